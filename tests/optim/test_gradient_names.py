"""An optimizer gives each parameter its own gradient, whichever part of the model named either."""

import copy
import gc
import pickle
import weakref

import pytest

import parigrad as pg
from parigrad import nn, optim

pytestmark = [pytest.mark.usefixtures("device"), pytest.mark.filterwarnings("error")]
compiled_or_not = pytest.mark.parametrize("wrap", [lambda f: f, pg.compile], ids=["plain", "compiled"])


def layer(weight):
    linear = nn.Linear(1, 1, bias=False)
    linear.weight[...] = weight
    return linear


def nested():
    """Both the model and its second part have a "0.weight". The gradients are 5 and 2."""
    return nn.Sequential(layer(2), nn.Sequential(layer(5)))


def gradients(model, part=None):
    return pg.grad(lambda _: model(pg.ones(1)).sum())(model if part is None else part)


def assert_weights(model, expected):
    assert [x.item() for x in model.state_dict().values()] == pytest.approx(expected)


TREATMENTS = {
    "none": (lambda grads: grads, 1),
    "copied": (dict, 1),
    "clipped": (lambda grads: optim.clip_grad_norm(grads, 29**0.5 / 4)[0], 0.25),
    "scaled": (lambda grads: {name: x / 2 for name, x in grads.items()}, 0.5),
    "new keys": (lambda grads: {name.encode().decode(): x for name, x in grads.items()}, 1),
    "picked": (lambda grads: {"1.0.weight": grads["1.0.weight"]}, 1),
    "renamed": (lambda grads: {"0.weight": grads["1.0.weight"]}, 1),
}


@compiled_or_not
@pytest.mark.parametrize("treatment", TREATMENTS)
def test_a_parts_optimizer_takes_its_own_from_the_whole_models_gradients(wrap, treatment):
    model, (treat, factor) = nested(), TREATMENTS[treatment]
    optimizer = optim.SGD(model[1].parameters(), lr=0.1)
    step = wrap(lambda: optimizer.step(treat(gradients(model))))
    step()
    assert_weights(model, [2, 5 - 0.2 * factor])


@pytest.mark.parametrize("treat", [pg.compile(dict), lambda x: pickle.loads(pickle.dumps(x))], ids=["call", "pickle"])
def test_gradients_may_leave_one_compiled_function_and_enter_another(treat):
    model = nested()
    find, step = pg.compile(lambda: gradients(model)), pg.compile(optim.SGD(model[1].parameters(), lr=0.1).step)
    for _ in range(3):
        step(treat(find()))
    assert_weights(model, [2, 4.4])


@compiled_or_not
def test_a_slice_is_numbered_anew_and_still_gets_its_own(wrap):
    model = nn.Sequential(layer(2), layer(5), layer(3))
    wrap(optim.SGD(model[1:].parameters(), lr=0.1).step)(gradients(model))
    assert_weights(model, [2, 4.4, 2])


def test_groups_may_be_named_by_different_parts():
    model = nn.Sequential({"body": layer(2), "head": layer(5)})
    body = {name: x for name, x in model.named_parameters() if name.startswith("body.")}
    optim.SGD([{"params": body}, {"params": model.head.parameters(), "lr": 1}], lr=0.1).step(gradients(model))
    assert_weights(model, [1.5, 3])


def test_a_weight_tied_to_an_earlier_one_gets_their_one_gradient():
    model = nested()
    model[1][0].weight = model[0].weight
    optim.SGD(model[1].parameters(), lr=0.1).step(gradients(model))
    assert_weights(model, [1.6, 1.6])


def test_gradients_of_the_optimizers_own_module_go_by_name():
    model = nested()
    whole, part = gradients(model), gradients(model, model[1])
    optim.SGD(model[1].parameters(), lr=0.1).step(part)
    assert_weights(model, [2, 4.8])
    optim.SGD(model.parameters(), lr=0.1).step({name: x for name, x in whole.items() if name.startswith("0.")})
    assert_weights(model, [1.5, 4.8])


def test_gradients_of_a_copy_go_by_name():
    model = nested()
    optim.SGD(model.parameters(), lr=0.1).step(gradients(copy.deepcopy(model)))
    assert_weights(model, [1.5, 4.8])


def only_the_first(model):
    return {name: x for name, x in gradients(model).items() if name.startswith("0.")}


MISMATCHES = {
    "a part's gradients": lambda m: (m, gradients(m, m[1])),
    "a part's, pickled": lambda m: (m, pickle.loads(pickle.dumps(gradients(m, m[1])))),
    "another layer's": lambda m: (m[1], only_the_first(m)),
    "a whole copy's": lambda m: (m[1], gradients(copy.deepcopy(m))),
}


@compiled_or_not
@pytest.mark.parametrize("case", MISMATCHES)
def test_a_gradient_that_only_shares_a_name_is_refused(wrap, case):
    model = nested()
    trained, grads = MISMATCHES[case](model)
    with pytest.raises(pg.ArgumentError, match="named_parameters"):
        wrap(optim.SGD(trained.parameters(), lr=0.1).step)(grads)
    assert_weights(model, [2, 5])


def test_a_frozen_parameter_does_not_take_its_namesakes_gradient():
    model = nested()
    optimizer = optim.SGD(dict(model[1].parameters()), lr=0.1)
    with pytest.raises(pg.ArgumentError, match="another part"):
        optimizer.step(gradients(model.freeze("1")))


def test_a_trainer_applies_gradients_by_the_same_rule():
    model = nested()
    whole = pg.Trainer(model, optimizer=optim.SGD(model.parameters(), lr=0.1), max_grad_norm=None)
    with pytest.raises(pg.ArgumentError, match="another part"):
        whole.apply(gradients(model, model[1]), 0.0)
    part = pg.Trainer(model[1], optimizer=optim.SGD(model[1].parameters(), lr=0.1), max_grad_norm=None)
    assert part.apply(gradients(model), 0.0).grad_norm == 2
    assert_weights(model, [2, 4.8])


def test_remembering_names_keeps_no_parameter_alive():
    model = nested()
    kept, freed = model[1], weakref.ref(model[0].weight)
    gradients(model)
    del model
    gc.collect()
    assert freed() is None
    optim.SGD(kept.parameters(), lr=0.1).step(gradients(kept))
    assert_weights(kept, [4.9])
