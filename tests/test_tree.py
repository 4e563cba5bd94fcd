"""`pg.tree`, against what JAX documents."""

import collections
import dataclasses

import pytest

import parigrad as pg
from parigrad.tree import map as tree_map

Point = collections.namedtuple("Point", "x y")


@dataclasses.dataclass
class Pair:
    first: object
    second: object


def test_leaves_skip_none_and_follow_the_sorted_keys():
    tree = {"b": [1, None, Point(2, 3)], "a": Pair(4, (5,)), "c": {}}
    leaves, treedef = pg.tree.flatten(tree)
    assert leaves == pg.tree.leaves(tree) == [4, 5, 1, 2, 3]
    assert pg.tree.unflatten(treedef, leaves) == tree
    assert {treedef} == {pg.tree.flatten(dict(reversed(tree.items())))[1]}
    assert pg.tree.leaves({1: "x", "a": "y"}) == ["x", "y"]


def test_map_pairs_leaves_by_key_and_takes_whole_subtrees_of_the_others():
    assert tree_map(lambda x, y: (x, y), {"a": 1, "b": [2, None]}, {"b": [[3], None], "a": 4}) == {
        "a": (1, 4),
        "b": [(2, [3]), None],
    }
    assert tree_map(lambda x: x is None, [1, None], is_leaf=lambda x: x is None) == [False, True]


def test_a_module_is_a_leaf_and_map_works_under_compile(on_cpu):
    layer = pg.nn.Linear(2, 2)
    assert pg.tree.leaves([layer]) == [layer]
    step = pg.compile(lambda w, g: pg.tree.map(lambda w, g: w - 2 * g, w, g))
    assert step({"w": pg.ones(2)}, {"w": pg.ones(2)})["w"].tolist() == [-1, -1]


@pytest.mark.parametrize("other", [{"a": [1]}, {"a": (1, 2)}, {"a": 1}, {"a": None}, {"b": [1, 2]}])
def test_another_structure_is_refused_with_its_place(other):
    with pytest.raises(pg.ShapeError, match=r"at tree(\['a'\])?, the first pytree has"):
        tree_map(max, {"a": [1, 2]}, other)


def test_unflatten_refuses_a_wrong_count_or_order():
    leaves, treedef = pg.tree.flatten([1, 2])
    with pytest.raises(pg.ArgumentError, match="has 2 leaves, but got 3"):
        pg.tree.unflatten(treedef, [1, 2, 3])
    with pytest.raises(pg.DTypeError, match="structure first"):
        pg.tree.unflatten(leaves, treedef)
