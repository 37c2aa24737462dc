import runpy

import pytest

from tests.jobs import ROOT, finish

ratings = runpy.run_path(str(ROOT / "examples/ratings.py"))
ROWS = [("ann", "007", "4.5"), ("NA", "7", "3"), ("ann", "é", "1"), ("bo b", "7", "2"), ("NA", "007", "5")]


def written(separator, header=(), end="\n", cell=str):
    return "".join(separator.join(map(cell, row)) + end for row in (*header, *ROWS))


@pytest.mark.parametrize(
    "data",
    [
        written("::", end="::1365029107\n").encode(),
        written("\t", end="\r\n\r\n").encode(),
        written(",", [("userId", "movieId", "rating")], "\r\n").encode("utf-8-sig"),
        written("\t").encode("utf-16"),
        ("Ratings, 2016,,\n\n" + written(",", [("User", "Item", "Rating")])).encode(),
        written(", ", cell='"{}"'.format).encode(),
        ("sep=;\n" + written(";", [("a", "b", "c")]).replace(".", ",") + ";;\n").encode(),
        ("rating,user,item\n" + "".join(f"{rating},{user},{item}\n" for user, item, rating in ROWS)).encode(),
    ],
)
def test_files_as_people_have_them(tmp_path, data):
    (tmp_path / "ratings").write_bytes(data)
    assert ratings["read"](tmp_path / "ratings").values.tolist() == [
        [user, item, float(x)] for user, item, x in ROWS
    ]


@pytest.mark.parametrize(
    ("data", "words"),
    [
        (b"", "a user, an item and a rating"),
        (b"1 2 3\n", "tabs"),
        (b"id,who,what,rating\n1,2,3,4\n", "Name three columns"),
        (("u0,m0,N/A\n" + written(",")).encode(), "line 1"),
        (("ann,7,\n" + written(",")).encode(), "line 1"),
        (b"PK\3\4\0\0", "not plain text"),
        (b"user,item,rating\n", "0 ratings"),
        ((written(",") + "\nann,7,good\n").encode(), "line 7"),
        ((written(",") + "ann,7\n").encode(), "line 6"),
        (('ann,"7,1\n' + written(",")).encode(), "quotation mark|on each line"),
    ],
)
def test_a_bad_file_gets_its_cause(tmp_path, data, words):
    (tmp_path / "ratings").write_bytes(data)
    with pytest.raises(ratings["BadRatings"], match=words):
        ratings["read"](tmp_path / "ratings")


def test_it_beats_the_biases_on_movielens(jobs):
    flags = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={jobs.port()}"]
    output = finish(jobs.torchrun(ROOT / "examples/recommender.py", *flags))
    baseline, ours = (float(line.split()[-1]) for line in output.splitlines() if line.startswith("Test RMSE"))
    assert ours < 0.87 < baseline < 0.9
