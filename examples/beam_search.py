"""A beam search, compiled whole. It ends on the device, as soon as no open beam can beat the best finished one."""

import parigrad as pg
import parigrad.nn.functional as F

VOCABULARY, WIDTH, MAX_LENGTH, START, END = 12, 4, 16, 0, 11
State = tuple[pg.Array, pg.Array, pg.Array]


def bigrams() -> pg.Array:
    """A small language model: the log-probability of each token after each. It tends to count upwards."""
    tokens = pg.arange(VOCABULARY)
    noise = pg.random.normal((VOCABULARY, VOCABULARY), key=pg.random.key(1))
    return F.log_softmax(noise - 2 * abs(tokens[None, :] - tokens[:, None] - 2))


@pg.compile
def search(model: pg.Array) -> State:
    """The length, the tokens and the log-probability of the best sequence."""
    stay = pg.where(pg.arange(VOCABULARY) == END, 0.0, -pg.inf)  # A finished beam repeats END at no cost.

    def is_open(state: State) -> pg.Array:
        length, beams, _ = state
        return beams[0, length - 1] != END  # The beams are sorted, and scores only fall.

    def extend(state: State) -> State:
        length, beams, scores = state
        last = beams[:, length - 1]
        totals = (scores[:, None] + pg.where(last[:, None] == END, stay, model[last])).reshape(-1)
        best = pg.argsort(-totals)[:WIDTH]
        beams = beams[best // VOCABULARY]
        beams[:, length] = best % VOCABULARY
        return length + 1, beams, totals[best]

    first = 1, pg.full((WIDTH, MAX_LENGTH), START), pg.where(pg.arange(WIDTH) == 0, 0.0, -pg.inf)
    length, beams, scores = pg.while_loop(is_open, extend, first, max_steps=MAX_LENGTH - 1)
    return length, beams[0], scores[0]


def main() -> tuple[list[int], float]:
    length, tokens, score = search(bigrams())
    found = tokens.tolist()[: length.item()]
    print(f"{found} has log-probability {score:.3f}")
    return found, score.item()


if __name__ == "__main__":
    main()
