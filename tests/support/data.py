"""Tiny data sets in the layouts of the official downloads."""

import random

RED = bytes([255] * 1024 + [0] * 1024 + [51] * 1024)
TEST_IMAGES = 70  # over two test batches
TEXT = " = Title = \n\n the cat sat on the <unk> mat \n the end \n"
# User, film, rating and time. User 7 rated films 30 and 20 last, in the same second.
RATINGS = [(7, 10, 4, 100), (7, 30, 5, 300), (7, 20, 3, 300), (9, 50, 1, 50), (9, 40, 2, 40)]
RATINGS_CSV = "userId,movieId,rating,timestamp\n" + "".join(
    f"{user},{film},{stars}.0,{time}\n" for user, film, stars, time in RATINGS
)


def write(path, content):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def write_all(root):
    noise = random.Random(0)
    cifar10, cifar100 = root / "cifar-10-batches-bin", root / "cifar-100-binary"
    for number in range(1, 6):
        records = (bytes([label]) + noise.randbytes(3072) for label in range(2))
        write(cifar10 / f"data_batch_{number}.bin", b"".join(records))
    write(cifar10 / "test_batch.bin", b"".join(bytes([i % 10]) + RED for i in range(TEST_IMAGES)))
    for name in ("train.bin", "test.bin"):
        write(cifar100 / name, b"".join(bytes([19, fine]) + RED for fine in (99, 42)))
    for split in ("train", "test"):
        write(root / "wikitext-2" / f"wiki.{split}.tokens", TEXT * 5)
        write(root / "aclImdb" / split / "pos" / "0_9.txt", "Good,<br />good film. It's good")
        write(root / "aclImdb" / split / "neg" / "0_1.txt", "A bad film" * (split == "train"))
    write(root / "ml-latest-small" / "ratings.csv", RATINGS_CSV)
    return root
