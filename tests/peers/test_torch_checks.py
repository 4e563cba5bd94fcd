"""The checker blames the line and the module in a PyTorch model, through `torch.compile` and `from_torch`."""

import json
import runpy
import sys
from pathlib import Path

import pytest
import torch
import transformers
from planted_faults.planting import Watch, miscompiling

import parigrad as pg
from parigrad.cli.main import main

MODEL = """\
import torch
from torch import nn

class Block(nn.Module):
    def __init__(self, floor):
        super().__init__()
        self.project, self.floor = nn.Linear(4, 4), floor

    def forward(self, x):
        h = self.project(x)
        spread = h.abs() * self.floor
        return self.root(spread) - h

    def root(self, x):
        return torch.sqrt(x)

class Net(nn.Module):
    def __init__(self, floor):
        super().__init__()
        self.embed = nn.Embedding(10, 4)
        self.norm, self.drop = nn.BatchNorm1d(4), nn.Dropout(0.2)
        self.blocks = nn.ModuleList([Block(1.0), Block(floor)])

    def forward(self, ids):
        x = self.embed(ids)
        x = self.drop(self.norm(x))
        for block in self.blocks:
            x = block(x)
        return x
"""
TRAINING = """
import sys
from parigrad.frontends.torch.backend import compile_graph
torch.manual_seed(0)
model = Net(float(sys.argv[1]))
compiled, optimizer = torch.compile(model, backend=compile_graph), torch.optim.SGD(model.parameters(), 0.01)
for _ in range(int(sys.argv[2])):
    compiled(torch.randint(10, (6,))).square().mean().backward()
    optimizer.step()
torch.save([model.state_dict(), torch.get_rng_state()], "state.pt")
"""


def line_of(text):
    (number,) = [number for number, line in enumerate(MODEL.splitlines(), 1) if text in line]
    return number


@pytest.fixture(autouse=True)
def in_a_folder(tmp_path, monkeypatch, on_cpu):
    monkeypatch.chdir(tmp_path)
    torch._dynamo.reset()
    torch.manual_seed(0)
    Path("model.py").write_text(MODEL)


def checked(script, *arguments):
    Path("script.py").write_text(script)
    status = main(["check", "--json", "report.json", "script.py", *arguments])
    return status, json.loads(Path("report.json").read_text())


def net(floor):
    return runpy.run_path(str(Path("model.py").absolute()))["Net"](floor).eval()


def test_a_sound_training_is_clean_in_both_passes_and_computes_the_same_bits(monkeypatch):
    status, report = checked(MODEL + TRAINING, "1", "3")
    assert status == 0 and {Path(x["file"]).name for x in report["kernels"] if x["line"]} == {"script.py"}
    places = {(x["line"], x["part"]) for x in report["kernels"]}
    parts = "blocks.1.project (Linear)", "the backward pass of blocks.0.project (Linear)"
    assert {(line_of("self.project(x)"), part) for part in parts} <= places
    state = torch.load("state.pt")
    torch._dynamo.reset()
    monkeypatch.setattr(sys, "argv", ["script.py", "1", "3"])
    runpy.run_path("script.py")
    torch.testing.assert_close(torch.load("state.pt"), state, rtol=0, atol=0)


@pytest.mark.parametrize(
    ("floor", "op", "part"),
    [("-1", "sqrt", "blocks.1 (Block)"), ("0", "divide", "the backward pass of blocks.1 (Block)")],
)
def test_a_nan_is_blamed_on_the_forward_line(capsys, floor, op, part):
    status, report = checked(MODEL + TRAINING, floor, "1")
    fault, line = report["faults"][0], line_of("torch.sqrt")
    assert (status, fault["kind"], fault["op"], fault["line"], fault["part"]) == (1, "nonfinite", op, line, part)
    assert f"script.py:{line}, in {part}\n    return torch.sqrt(x)\n" in capsys.readouterr().out


def test_a_wrong_kernel_is_blamed_on_its_line_through_both_routes():
    with Watch(lambda step: True, miscompiling("abs", lambda apply, x: apply(x) + apply(x))).running():
        fault = checked(MODEL + TRAINING, "1", "1")[1]["faults"][0]
        other = pg.check(pg.from_torch(net(1), ids := pg.arange(6)), ids).first_fault
    expected = "wrong", "abs", line_of("h.abs()"), "blocks.0 (Block)"
    assert (fault["kind"], fault["op"], fault["line"], fault["part"]) == expected
    assert (other.kind, other.op, other.line, other.part) == expected


@pytest.mark.parametrize(("floor", "grad"), [(-1, False), (0, True)])
def test_a_converted_model_is_blamed_for_its_nan(floor, grad):
    fault = pg.check(pg.from_torch(net(floor), ids := pg.arange(6)), ids, grad=grad).first_fault
    assert (fault.kind, Path(fault.file).name, fault.part) == ("nonfinite", "model.py", "blocks.1 (Block)")
    assert fault.line == line_of("torch.sqrt")


def test_errors_explain_and_profile_name_the_line(capsys):
    from parigrad.frontends.torch.backend import compile_graph

    model = pg.from_torch(original := net(1), ids := pg.arange(6))
    place = rf"size 10, at .*model.py:{line_of('self.embed(ids)')}, in embed \(Embedding\)"
    for run in (model, pg.compile(model)):
        with pytest.raises(pg.IndexingError, match=place):
            run(ids + 5).numpy()
    with pytest.raises(pg.IndexingError, match=place):
        torch.compile(original, backend=compile_graph)(torch.arange(6) + 5)
    pg.explain(model, ids, code=False)
    assert f"model.py:{line_of('self.project(x)')}, in blocks.1.project (Linear)" in capsys.readouterr().out
    with pg.profile() as profile:
        pg.eval(model(ids))
    assert f"model.py:{line_of('self.project(x)')}" in str(profile)


BERT = """
import torch, transformers
from parigrad.frontends.torch.backend import compile_graph
config = transformers.BertConfig(vocab_size=9, hidden_size=8, num_hidden_layers=1, num_attention_heads=2)
model = torch.compile(transformers.BertForSequenceClassification(config), backend=compile_graph)
mask = torch.arange(6) < torch.tensor([[6], [4]])
model(torch.randint(9, (2, 6)), attention_mask=mask, labels=torch.tensor([0, 1])).loss.backward()
"""


def test_a_librarys_model_is_clean_and_its_modeling_file_is_named():
    """The gradient of the keys' bias is truly zero, so in the backward plan it is all rounding noise."""
    status, report = checked(BERT)
    assert status == 0 and {Path(x["file"]).name for x in report["kernels"] if x["line"]} == {"modeling_bert.py"}
    assert "the backward pass of bert.encoder.layer.0.output.dense (Linear)" in {x["part"] for x in report["kernels"]}


def test_the_users_line_comes_before_a_librarys():
    class Wrapper(torch.nn.Module):
        def __init__(self):
            super().__init__()
            self.gelu = transformers.activations.NewGELUActivation()

        def forward(self, x):
            return self.gelu(x)

    (kernel,) = pg.check(pg.from_torch(Wrapper(), x := pg.ones(3)), x).kernels
    assert (kernel.file, kernel.line) == (__file__, Wrapper.forward.__code__.co_firstlineno + 1)
    assert kernel.part.startswith("gelu (NewGELUActivation at activations.py:")


@pytest.mark.filterwarnings("ignore::parigrad.frontends.torch.backend.FallbackWarning")
def test_plain_layers_are_named_and_so_are_the_ops_that_were_not_checked(capsys):
    script = """
import torch
from parigrad.frontends.torch.backend import compile_graph
x = torch.compile(torch.nn.Sequential(torch.nn.Linear(3, 3)), backend=compile_graph)(torch.ones(2, 3))
opaque = torch.library.custom_op("checked::opaque", lambda x: x + 1, mutates_args=(), schema="(Tensor x) -> Tensor")
opaque.register_fake(torch.empty_like)
torch.compile(lambda x: opaque(x), backend=compile_graph)(x.detach())
"""
    status, report = checked(script)
    assert status == 0 and {(Path(x["file"]).name, x["part"]) for x in report["kernels"]} == {
        ("linear.py", "0 (Linear)")
    }
    assert "checked.opaque.default" in capsys.readouterr().out.partition("ran in PyTorch, and were not checked:")[2]
