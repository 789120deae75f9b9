"""Routing files as people save them give the same result, or a message with the line and the cause."""

import re

import numpy as np
import pytest

from tokenferry import InvalidArgument
from tokenferry._tools.bench.routing_file import read_routing

TOKENS = """layer,token,e0,e1,w0,w1
3,0,4,1,0.75,0.25
3,1,0,-1,0.5,0.125
3,2,2,4,0.375,0.625
7,0,6,5,0.5,0.5
"""
IDS = [[4, 1], [0, -1], [2, 4]]
WEIGHTS = [[0.75, 0.25], [0.5, 0.125], [0.375, 0.625]]
HEADER, *ROWS = TOKENS.splitlines()
COUNTS = "domain,layer,expert,count\nbook,0,0,1500\nbook,0,2,7\ncode,0,0,20\ncode,1,3,9\n"

SAME_TOKENS = {
    "plain": TOKENS,
    "semicolons and decimal commas": TOKENS.replace(",", ";").replace(".", ","),
    "tabs": TOKENS.replace(",", "\t"),
    "bars": TOKENS.replace(",", " | "),
    "aligned with spaces": "Recorded routing\n" + TOKENS.replace(",", "   "),
    "byte-order mark": TOKENS.encode("utf-8-sig"),
    "UTF-16": TOKENS.encode("utf-16"),
    "UTF-16 without a mark": TOKENS.encode("utf-16-be"),
    "UTF-32": TOKENS.encode("utf-32"),
    "Windows title": ("Routage enregistr\xe9\r\n" + TOKENS.replace("\n", "\r\n")).encode("cp1252"),
    "carriage returns": TOKENS.replace("\n", "\r"),
    "header case": TOKENS.replace(HEADER, " Layer,TOKEN,Expert_0,expert 1,Weight0,W1"),
    "columns from one": TOKENS.replace(HEADER, "layer,token,e1,e2,w1,w2"),
    "title and blank rows": "sep=,\nExperts e0 to e1,,,\n\n" + TOKENS.replace("\n", "\n,,,,,\n\n"),
    "comments": "# " + TOKENS + "# the end\n",
    "quoted": re.sub(r"[^,\n]+", r'"\g<0>"', TOKENS),
    "index and empty columns": f",{HEADER},\n" + "".join(f"{i},{row},\n" for i, row in enumerate(ROWS)),
    "sorted otherwise": "\n".join([HEADER, *reversed(ROWS)]),
    "reordered columns": "\n".join(",".join(reversed(line.split(","))) for line in TOKENS.splitlines()),
    "header repeated": "\n".join([HEADER, *ROWS[:2], HEADER, *ROWS[2:]]),
    "ids as floats": TOKENS.replace("3,0,4,1,", "3.0,0,4.0,1e0,"),
    "total row": TOKENS + "Total,3,12,9,2.125,1.5\n",
}


@pytest.fixture
def read(tmp_path):
    def read(content, layer=None):
        path = tmp_path / "routing.csv"
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return read_routing(str(path), layer)

    return read


@pytest.mark.parametrize("form", SAME_TOKENS)
def test_every_form_gives_the_same_tokens(read, form):
    routing = read(SAME_TOKENS[form])
    assert (routing.ids.tolist(), routing.weights.tolist()) == (IDS, WEIGHTS)
    assert (routing.experts, routing.name) == (7, "routing.csv layer 3")


def test_layer_is_chosen(read):
    assert read(TOKENS, 7).ids.tolist() == [[6, 5]]


def test_missing_weights_are_equal(read):
    assert read("e0,e1\n1,0\n").weights.tolist() == [[0.5, 0.5]]


@pytest.mark.parametrize("count", ["1500", '"1,500"', "1 500", "1'500", "1500.0", "1.5E+03"])
def test_counts_are_summed_within_the_layer(read, count):
    routing = read(COUNTS.replace("1500", count) + "Total,1,5,1536\n")
    assert routing.counts.tolist() == [1520, 0, 7, 0]
    assert "2 rows per expert, summed" in routing.name


@pytest.mark.parametrize(
    ("content", "layer", "message"),
    [
        ("", None, "is empty"),
        (HEADER, None, "a header but no rows"),
        ("\n" + "\n".join(ROWS), None, "line 2: '3,0,4,1,0.75,0.25' is not a header"),
        (b"PK\x03\x04rest", None, "save or unpack it as CSV"),
        (bytes(range(256)) * 8, None, "is not a header"),
        (TOKENS, 4, r"--layer is 4, .* has layers \[3, 7\]"),
        ("e0\n1\n", 0, "has no layer column"),
        ("e0\n-1\n", None, "no token chooses an expert"),
        ("title\n\n" + TOKENS.replace("3,1,0,", "3,1,x,"), None, "line 5: e0 is 'x'; expected a number"),
        (TOKENS.replace("3,1,0,", "3,1,,"), None, "line 3: e0 is empty"),
        (TOKENS.replace("3,1,0,", "3,1,0.5,"), None, "line 3: e0 is '0.5'; expected a whole number"),
        (TOKENS.replace("-1", "-2"), None, "line 3: e1 is '-2'; expected a whole number, -1 or more"),
        (TOKENS.replace("-1", "0"), None, "line 3: e1 repeats expert 0"),
        (TOKENS.replace("-1", "99999999"), None, "line 3: e1 is 99999999; expert ids end at"),
        (TOKENS.replace("0.125", "nan"), None, "line 3: w1 is 'nan'"),
        (TOKENS.replace("3,1,0,", "#REF!,1,0,"), None, "line 3: layer is '#REF!'"),
        (TOKENS.replace(",0.125", ""), None, "line 3: 5 fields, but the header on line 1 has 6"),
        (TOKENS.replace("0.125", "0,125"), None, "line 3: 7 fields"),
        (TOKENS.replace("3,1,0,", '3,"1,0,'), None, "line 3: 2 fields"),
        (TOKENS.replace("e1", "e2"), None, "line 1: the header has e2 but no e1"),
        (TOKENS.replace("e1", "e0"), None, "line 1: the header has column e0 twice"),
        (TOKENS.replace("w1", "note"), None, "line 1: the weights w0 do not match the ids e0, e1"),
        (COUNTS.replace("1500", "1.500"), None, "line 2: count is '1.500', where '.' may mark decimals"),
        (COUNTS.replace("1500", "-3"), None, "line 2: count is '-3'"),
    ],
)
def test_errors_name_the_line_and_cause(read, content, layer, message):
    with pytest.raises(InvalidArgument, match=message):
        read(content, layer)


def test_damaged_files_are_read_or_refused(read):
    random = np.random.default_rng(0)
    refused = 0
    for _ in range(300):
        data = bytearray((TOKENS, COUNTS)[random.integers(2)].encode())
        for position in random.integers(len(data), size=2):
            data[position] = random.choice(list(b'\0\n\r",;-.#e9 \xff'))
        try:
            assert read(bytes(data)).experts > 0
        except InvalidArgument as error:
            assert "routing.csv" in str(error)
            refused += 1
    assert 0 < refused < 300


@pytest.mark.parametrize(
    ("name", "layer", "skew"),
    [("deepseek_v2_lite_intent.csv", 26, 3.59), ("deepseek_v2_lite_translation.csv", 18, 6.62)],
)
def test_recorded_routing_has_its_published_skew(routing_dir, name, layer, skew):
    routing = read_routing(str(routing_dir / name), layer)
    load = np.bincount(routing.ids.ravel(), minlength=routing.experts)
    assert (routing.ids.shape, routing.experts) == ((4096, 6), 64)
    assert load.max() / load.mean() == pytest.approx(skew, abs=0.005)
