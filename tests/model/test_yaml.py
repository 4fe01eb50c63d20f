import pytest

from tests.model.samples import YAML, write_text
from yoloship.errors import ModelError
from yoloship.model import ops
from yoloship.model.load import has_weights, load_model


@pytest.fixture
def load(tmp_path):
    return lambda text: load_model(write_text(tmp_path / "net.yaml", text))


def test_rows_become_layers_with_upstreams_keys(load):
    model = load(YAML)

    assert not has_weights("net.yaml")
    assert {"model.1.1.rbr_identity.weight", "model.6.ia.1.implicit"} <= model.weights.keys()
    assert [level.stride for level in model.manifest.levels] == [2, 4]
    assert model.graph.nodes[2].op == ops.LEAKY


@pytest.mark.parametrize(
    ("clean", "typed"),
    [
        ("\n", "  \r\n\r\n"),
        ("nc: 2", "\ufeff# modèle\nnc: 2\nch: 3"),
        ("None", "null"),
        ("  - [", "\t-\t["),
        ("nc: 2", "base: &base {nc: 2}\n<<: *base"),
        ("SPPCSPC, [8]", "SPPCSPC, [8, 1, False, 0.5, '(5, 9, 13)']"),
        ("nn.LeakyReLU(0.1)", "'nn.LeakyReLU(negative_slope=.1, inplace=True)'"),
        ("[4,5, 6,7]\n  - [20,21, 30,31]", "[20,21, 30,31]\n  - [4,5, 6,7]"),
    ],
)
def test_a_yaml_as_people_type_it_gives_the_same_model(load, clean, typed):
    expected, found = load(YAML), load(YAML.replace(clean, typed))

    assert (found.graph, found.manifest) == (expected.graph, expected.manifest)


def test_heads_listed_coarsest_first_keep_their_own_anchors(load):
    model = load(YAML.replace("[5, 3]", "[3, 5]"))

    assert model.graph.outputs == ("model.6.im.1", "model.6.im.0")
    assert model.manifest.levels == load(YAML).manifest.levels


def test_a_count_of_anchors_gives_usable_ones(load):
    model = load(YAML.replace("\n  - [4,5, 6,7]\n  - [20,21, 30,31]", " 2"))

    assert [v.anchors for v in model.manifest.levels] == [((6, 6), (11, 11)), ((11, 11), (23, 23))]


def test_an_auxiliary_head_reads_the_second_half_of_the_inputs(load):
    graph = load(YAML.replace("[5, 3], 1, IDetect", "[5, 3, 4, 2], 1, IAuxDetect")).graph

    assert graph.aux_outputs == ("model.6.m2.0", "model.6.m2.1")


@pytest.mark.parametrize(
    ("old", "new", "message"),
    [
        ("SPPCSPC", "C3", ":11: C3: this module is not supported"),
        ("IDetect", "IKeypoint", ":16: IKeypoint: this module is not supported"),
        ("nn.LeakyReLU(0.1)", "exit(3)", r":8: Conv: activation 'exit\(3\)' is not supported"),
        ("[8, 3, 2", "[2*4, 3, 2", ":8: Conv: Expected `int`"),
        ("nearest", "bilinear", ":14: nn.Upsample: .*bilinear"),
        ("[-1, 1], 1", "[-1, 9], 1", ":15: Concat: .*not an earlier layer"),
        ("[-1, 1], 1", "[-1, 2], 1", ":15: Concat: .*different sizes"),
        ("[5, 3]", "[5]", ":16: IDetect: 'anchors' needs 1 lists"),
        ("[8, 3, 1]", "[100000, 3, 1]", ":9: RepConv: .*over the limit"),
        ("anchors:", "scales:", ": .*YOLOv8 is not supported"),
        ("nc: 2", "nc: 2\nch: 1", r": .*\$.ch"),
        ("nc: 2", "nc: !!python/name:os.getcwd", ":1: not valid YAML"),
        ("nc: 2", "nc: " + "[" * 100, ":1: nested deeper"),
        ("nc: 2", "nc: !!bool x", ": not valid YAML"),
        ("nc: 2", "nc: !!timestamp x", ": not valid YAML"),
        ("nc: 2", "#" * (2 << 20), ": .*over the limit"),
    ],
    ids=lambda value: value[:20],
)
def test_what_is_not_yolov7_is_refused_by_name_and_line(load, old, new, message):
    with pytest.raises(ModelError, match=f"net.yaml({message})"):
        load(YAML.replace(old, new, 1))
