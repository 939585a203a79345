"""The examples' data sets, on small files made here."""

import functools
import hashlib
import http.server
import re
import shutil
import threading

import pytest
import torch

from loaders import cifar, download, imdb, movielens, wikitext
from loaders.ratings import find_ratings, read_ratings
from support.data import RATINGS, RATINGS_CSV, TEST_IMAGES, TEXT, write, write_all

RECORD_BYTES = 3073


@pytest.fixture
def root(tmp_path):
    return write_all(tmp_path / "data")


def everything(examples):
    return examples[torch.arange(len(examples))]


def test_cifar_is_read_as_colour_planes(root):
    train, test = cifar.cifar10(root)
    assert (len(train), len(test)) == (10, TEST_IMAGES)
    images, labels = test[torch.tensor([2, 13])]
    assert labels.tolist() == [2, 3]
    pixel = (images * cifar.STD + cifar.MEAN)[1, :, 5, 7]
    torch.testing.assert_close(pixel, torch.tensor([1, 0, 0.2]))
    assert everything(cifar.cifar100(root)[0])[1].tolist() == [99, 42]


def test_each_training_image_gets_its_own_shift_and_flip():
    record = torch.zeros(1, RECORD_BYTES, dtype=torch.uint8)
    record[0, 1 + 32 * 16 + 8] = 255  # red, at row 16 and column 8
    torch.manual_seed(0)
    images, _ = cifar.Images(record, augment=True)[torch.zeros(3000, dtype=torch.int64)]
    found = {divmod(int(at), 32) for at in images[:, 0].flatten(1).argmax(1)}
    assert found == {(r, c) for r in range(12, 21) for c in (*range(4, 13), *range(19, 28))}


@pytest.mark.parametrize(
    ("damage", "message"),
    [
        (lambda path: path.unlink(), "is missing"),
        (lambda path: path.write_bytes(b""), "is truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:-1]), "is truncated"),
        (lambda path: path.write_bytes(path.read_bytes()[:RECORD_BYTES]), "is truncated"),
        (lambda path: path.write_bytes(b"<" * 2 * RECORD_BYTES), "is not CIFAR-10"),
    ],
)
def test_a_bad_cifar_file_is_named(root, damage, message):
    damage(root / "cifar-10-batches-bin" / "data_batch_3.bin")
    with pytest.raises((OSError, ValueError), match=f"data_batch_3.bin {message}"):
        cifar.cifar10(root)


@pytest.mark.parametrize("text", [TEXT, "\ufeff" + TEXT.replace("\n", "\r\n")])
def test_each_wikitext_token_is_a_target_once(root, text):
    write(root / "wikitext-2" / "wiki.test.tokens", text)
    _, test, words = wikitext.wikitext2(root, length=5, most_words=3)
    inputs, targets = (part.flatten().tolist() for part in everything(test))
    unk, eos, the = range(words)
    expected = [unk, unk, unk, eos, eos, the, unk, unk, unk, the, unk, unk, eos, the, unk, eos]
    assert targets == expected + [wikitext.NO_TARGET] * 4
    assert inputs[:16] == [eos, *expected[:-1]]


def test_a_review_keeps_its_last_words_and_may_be_empty(root):
    _, test = imdb.imdb_tokens(root, words=4, length=4)
    tokens, labels = everything(test)
    assert (tokens.tolist(), labels.tolist()) == ([[0] * 4, [2, 3, imdb.UNKNOWN, 2]], [0, 1])


def separated_by(delimiter):
    return "".join(delimiter.join(map(str, rating)) + "\n" for rating in RATINGS)


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("ratings.csv", RATINGS_CSV),
        ("ratings.csv", "\ufeff" + RATINGS_CSV.replace("\n", "\r\n")),
        ("ratings.csv", RATINGS_CSV.replace(",", ";").replace(".", ",")),
        ("ratings.csv", RATINGS_CSV.upper().replace(",", ", ")),
        ("ratings.csv", "\n,,,\n" + RATINGS_CSV.replace("\n", "\n\n, , ,\n  \n")),
        ("ratings.csv", re.sub(r"[^,\n]+", r'"\g<0>"', RATINGS_CSV).strip()),
        ("ratings.csv", re.sub(r"(?m)^(\w+),(.*)", r"\2,\1", RATINGS_CSV)),
        ("ratings.dat", separated_by("::")),
        ("u.data", "\ufeff" + separated_by("\t").replace("\n", "\r\n\r\n")),
    ],
)
def test_ratings_read_the_same_however_they_were_saved(tmp_path, name, text):
    columns = read_ratings(write(tmp_path / name, text))
    assert torch.stack(columns, 1).tolist() == [[u, f, t] for u, f, _, t in RATINGS]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("", "header"),
        (separated_by(","), "header"),
        (RATINGS_CSV.replace("timestamp", "timestamps"), "lacks timestamp"),
        (RATINGS_CSV.splitlines()[0] + "\n", "has no ratings"),
        (RATINGS_CSV.replace("7,30", "7,"), "rating number 2 has no movieid"),
        (RATINGS_CSV.replace("100", "1.0E+02"), r"1.0E\+02"),
        (RATINGS_CSV[:-8], "Expected 4 columns"),
        (RATINGS_CSV.encode("utf-16"), "utf-8"),
    ],
)
def test_bad_ratings_name_the_cause(tmp_path, content, message):
    with pytest.raises(ValueError, match=f"ratings.csv.*{message}"):
        read_ratings(write(tmp_path / "ratings.csv", content))


def test_each_users_last_film_is_held_out_and_negatives_are_unrated(root):
    train, test, users, items = movielens.movielens(find_ratings(root, "ml-20m"))
    assert (users, items, len(train)) == (2, 5, 3 * 5)
    candidates = everything(test)[0][:, :, 1]
    assert candidates[:, 0].tolist() == [2, 4]
    assert [set(row[1:].tolist()) for row in candidates] == [{3, 4}, {0, 1, 2}]

    pairs, labels = train[torch.arange(len(train)).repeat(50)]
    rated = {(0, 0), (0, 1), (1, 3)}
    assert set(map(tuple, pairs[labels == 1].tolist())) == rated
    every_pair = {(user, item) for user in range(users) for item in range(items)}
    assert set(map(tuple, pairs[labels == 0].tolist())) == every_pair - rated


def test_the_preferred_movielens_set_wins(root):
    older = write(root / "ml-1m" / "ratings.dat", separated_by("::"))
    assert find_ratings(root, "ml-1m") == find_ratings(older.parent, "ml-20m") == older
    assert find_ratings(root, "ml-latest-small").name == "ratings.csv"
    with pytest.raises(FileNotFoundError, match="unpack a MovieLens set"):
        find_ratings(root / "wikitext-2", "ml-20m")


@pytest.fixture
def site(tmp_path):
    """A folder, and the address at which a local server offers it."""
    (folder := tmp_path / "site").mkdir()
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=folder)
    with http.server.HTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=[0.01]).start()
        yield folder, f"http://127.0.0.1:{server.server_port}"
        server.shutdown()


@pytest.mark.parametrize(("kind", "name"), [("zip", "set.zip"), ("gztar", "set.tar.gz")])
def test_a_download_is_checked_unpacked_and_made_once(root, site, tmp_path, kind, name):
    (served, address), target = site, tmp_path / "new" / "data"
    shutil.make_archive(served / "set", kind, root, "ml-latest-small")
    with pytest.raises(ValueError, match="does not match"):
        download.download(download.Archive(f"{address}/{name}", "md5:" + "0" * 32), target)
    assert not list(target.iterdir())

    checksum = hashlib.md5((served / name).read_bytes()).hexdigest()
    archive = download.Archive(f"{address}/{name}", f"md5:{checksum}")
    download.download(archive, target)
    (served / name).unlink()
    download.download(archive, target)
    assert movielens.movielens(find_ratings(target, "ml-20m"))[2:] == (2, 5)
    with pytest.raises(OSError, match="404"):
        download.download(archive, tmp_path / "elsewhere")
