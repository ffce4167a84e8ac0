"""How layers nest and fold, and which rows of a tree are shown."""

import pytest
from hypothesis import given
from hypothesis import strategies as st

from layerscope_server.query.definitions import DeclaredLayer
from layerscope_server.query.grouping import Grouping
from layerscope_server.query.tree import Folding, Tree, with_insides
from layerscope_server.render.showing import Outline


def declared(*layers, backend=None):
    """Each is a name, or a name with other fields."""
    pairs = ((each, {}) if isinstance(each, str) else each for each in layers)
    usual = {"network": 0, "parent": None, "backend": backend, "op": None, "shapes": None, "inputs": []}
    return [DeclaredLayer(id=id_, name=name, **usual | fields) for id_, (name, fields) in enumerate(pairs)]


def drawn(layers, **options):
    blocks = Tree(layers, **options).blocks
    return ["  " * each.depth + each.label + f" x{len(each.members)}" * bool(each.members[1:]) for each in blocks]


@pytest.mark.parametrize(
    ("pattern", "name"),
    [
        ("/encoder/layer.{}/{}", "/encoder/layer.*/ffn_up"),
        ("blk.{}.{}", "blk.*.ffn_up"),
        ("bert/layer_{}/{}", "bert/layer_*/ffn_up"),
    ],
)
def test_paths_nest_and_twins_fold(pattern, name):
    layers = declared(*(pattern.format(index, part) for index in range(12) for part in ("attn_q", "ffn_up")))
    assert [(block.name, block.depth, len(block.members)) for block in Tree(layers).blocks] == [
        (name[:-7], 0, 12),
        (name.replace("ffn_up", "attn_q"), 1, 12),
        (name, 1, 12),
    ]
    assert set(Grouping("block").groups(layers).values()) == {name, name.replace("ffn_up", "attn_q")}


def test_siblings_of_different_kinds_stay_apart():
    ops = ["Conv", "ReLU"] * 3 + ["Pool", "Pool"]
    layers = declared(*((f"features.{index}", {"op": op}) for index, op in enumerate(ops)))
    assert drawn(layers) == ["features.* x3", "features.* x3", "features.6", "features.7"]
    halves = ["0/self/q", "0/self/k", "0/norm", "1/ffn/up", "1/ffn/down", "1/norm"]
    t5 = declared(*(f"/block.{block}/layer.{half}" for block in range(2) for half in halves))
    assert [line for line in drawn(t5) if "layer" in line] == ["  layer.0 x2", "  layer.1 x2"]


def test_a_declared_parent_comes_before_a_path():
    layers = declared("a.x", ("b.y", {"parent": 0}), "b.z", ("conv", {"parent": 2}), ("conv", {"parent": 2}))
    assert drawn(layers) == ["a.x", "  b.y", "b.z", "  conv #1", "  conv #2"]
    assert [block.name for block in Tree(layers).blocks][:2] == ["a.x", "a.x/b.y"]


def test_a_path_that_was_sent_stands_for_the_name():
    layers = declared(*((f"node_{index}", {"path": f"h.{index}.mlp/Gemm"}) for index in range(3)))
    assert drawn(layers) == ["h.*.mlp/Gemm x3"]


@pytest.mark.parametrize("connected", [True, False])
def test_a_fused_node_joins_its_neighbours(connected):
    block = ["/h.{}/attn/MatMul", "/h.{}/mlp/up/MatMul", "BiasGelu_token_{}", "/h.{}/mlp/down/MatMul", "Skip_token_{}"]
    names = [name.format(index) for index in range(3) for name in block][:-1]
    fields = [{"op": name.split("_")[0], "inputs": [at - 1] * (connected and at > 0)} for at, name in enumerate(names)]
    groups = Grouping("block").groups(declared(*zip(names, fields, strict=True)))
    assert (groups[2], groups[4]) == ("/h.*/mlp/BiasGelu", "/h.*/Skip")


def test_the_ends_of_a_home_grown_network_stay_outermost():
    layers = declared("embed", *(f"h.{index}/{part}" for index in range(2) for part in "ab"), "head")
    assert [line for line in drawn(layers) if line[0] != " "] == ["embed", "h.* x2", "head"]


def test_deep_chains_and_circles_of_parents_end():
    chain = declared(*((f"n{at}.x", {"parent": at - 1}) for at in range(3000)), "/a" * 3000, ("me", {"parent": 3001}))
    assert sorted(layer.id for layer in Tree(chain).layers) == list(range(3002))


_NAMES = st.text("ab01./_(", max_size=8).filter(bool)


@given(
    st.lists(st.tuples(_NAMES, st.none() | st.integers(0, 12), st.sampled_from([None, "A"])), max_size=12), st.data()
)
def test_every_layer_counts_once_and_every_level_adds_up(fields, data):
    layers = declared(*((name, {"parent": parent, "op": op}) for name, parent, op in fields))
    times = {layer.id: 1 << layer.id for layer in layers}
    tree = Tree(layers, folding=data.draw(st.sampled_from(Folding)))
    assert sorted(id_ for block in tree.blocks for id_ in tree.own_layers(block)) == list(times)
    depths, own = [block.depth for block in tree.blocks], [sum(map(times.get, tree.own_layers(x))) for x in tree.blocks]
    totals = tree.totals(times)
    assert totals == with_insides(depths, own)

    room = data.draw(st.integers(2, 8))
    lines = Outline(depths, totals).lines(room)
    assert len(lines) <= room
    is_open = [later.depth > line.depth for line, later in zip(lines, lines[1:] + lines[-1:], strict=True)]
    counted = (
        own[line.places[0]] if opened else sum(totals[at] for at in line.places)
        for line, opened in zip(lines, is_open, strict=True)
    )
    assert sum(counted) == sum(times.values())
