import gzip
import struct
from pathlib import Path

import numpy as np
import pytest
import torch
from PIL import Image

from lockstep import BadInput
from lockstep.recipes import classifier, networks

FASHION = Path("/usr/share/datasets/fashion-mnist")
PIXELS = np.arange(6 * 16, dtype=np.uint8).reshape(6, 4, 4)
LABELS = np.array([0, 1, 2, 0, 1, 2], dtype=np.uint8)


def idx(array):
    return struct.pack(f">HBB{array.ndim}I", 0, 8, array.ndim, *array.shape) + array.tobytes()


def test_digits_have_a_fixed_split():
    recipe = classifier.build()
    assert (len(recipe.train_data), len(recipe.validation_data)) == (1437, 360)
    assert recipe.validation_data.labels[:4].tolist() == [0, 5, 0, 5]


def test_fashion_mnist_opens_as_debian_ships_it(unavailable):
    if not FASHION.exists():
        unavailable("needs Debian's dataset-fashion-mnist")
    recipe = classifier.build(data=str(FASHION))
    image, label = recipe.train_data[0]
    assert (len(recipe.train_data), len(recipe.validation_data)) == (60000, 10000)
    assert (image.shape, image.max(), label) == ((1, 28, 28), 1, 9)


def test_idx_files_open_gzipped_or_not_and_a_bad_one_is_named(tmp_path):
    (tmp_path / "train-images.idx3-ubyte").write_bytes(idx(PIXELS))
    with pytest.raises(BadInput, match=r"train-labels-idx1-ubyte \(or .gz\) is missing"):
        classifier.build(data=str(tmp_path))
    (tmp_path / "train-labels-idx1-ubyte.gz").write_bytes(gzip.compress(idx(LABELS)))
    image, label = classifier.build(data=str(tmp_path)).train_data[5]
    assert image.equal(torch.tensor(PIXELS[5:]) / 255) and label == 2
    (tmp_path / "train-images.idx3-ubyte").write_bytes(idx(PIXELS)[:-1])
    with pytest.raises(BadInput, match=r"train-images\.idx3-ubyte is not a whole IDX file"):
        classifier.build(data=str(tmp_path))


def test_npz_images_may_have_their_channels_last(tmp_path):
    colour = np.random.default_rng(0).integers(256, size=(6, 8, 9, 3), dtype=np.uint8)
    np.savez(
        tmp_path / "a.npz", X_train=colour, y_train=LABELS[:, None], x_test=colour, y_test=LABELS
    )
    recipe = classifier.build(data=str(tmp_path / "a.npz"))
    image, _ = recipe.validation_data[1]
    assert image.equal(torch.tensor(colour[1]).permute(2, 0, 1) / 255)
    assert recipe.model(torch.stack([image, image])).shape == (2, 3)


@pytest.mark.parametrize(
    ("arrays", "message"),
    [
        ({"images": PIXELS}, "holds images: name the arrays x_train and y_train"),
        ({"x": PIXELS, "y": LABELS[:5]}, "6 inputs need as many"),
        ({"x": PIXELS, "y": LABELS.astype(int) - 1}, "label -1 of sample 0 is out of range"),
        (
            {"x": PIXELS, "y": LABELS, "x_test": PIXELS, "y_test": LABELS + 7},
            "label 9 of validation sample 2",
        ),
        ({"x": np.array([{}]), "y": LABELS}, "not an .npz file of plain arrays"),
        ({"x": PIXELS[:, 0], "y": LABELS}, "cnn needs images"),
    ],
)
def test_a_bad_npz_file_is_named(tmp_path, arrays, message):
    np.savez(tmp_path / "a.npz", **arrays)
    with pytest.raises(BadInput, match=message) as caught:
        classifier.build(data=str(tmp_path / "a.npz"))
    assert "a.npz" in str(caught.value)


def test_an_image_folder_may_be_untidy(tmp_path):
    grey = {
        "train/cat/A.JPG": Image.new("L", (30, 20), 128),
        "train/cat/deeper/b é.PNG": Image.new("RGBA", (9, 40), (128, 128, 128, 255)),
        "train/dog/c.gif": Image.new("RGB", (16, 16), (128, 128, 128)).quantize(),
        "train/dog/d.png": Image.fromarray(np.full((5, 5), 128 << 8, np.uint16)),
        "train/dog/e.jpeg": Image.new("RGB", (16, 16), (128, 128, 128)).convert("CMYK"),
        "Val/dog/f.png": Image.new("LA", (16, 16), (128, 255)),
    }
    strays = "train/README train/cat/Thumbs.db train/cat/._A.JPG"
    strays += " train/.ipynb_checkpoints/a.png train/empty/a.txt"
    for name in [*grey, *strays.split()]:
        (tmp_path / name).parent.mkdir(parents=True, exist_ok=True)
        grey[name].save(tmp_path / name) if name in grey else (tmp_path / name).write_text("?")

    recipe = classifier.build(data=str(tmp_path), image_size=8)
    samples = [
        data[i] for data in (recipe.train_data, recipe.validation_data) for i in range(len(data))
    ]
    assert [label for _, label in samples] == [0, 0, 1, 1, 1, 1]
    for image, _ in samples:
        torch.testing.assert_close(image, samples[0][0], atol=0.03, rtol=0)
    assert recipe.model.head.out_features == 2


def test_training_images_are_augmented_and_validation_images_are_not(tmp_path):
    for split in ("train", "val"):
        (tmp_path / split / "a").mkdir(parents=True)
        Image.linear_gradient("L").save(tmp_path / split / "a/a.png")
    recipe = classifier.build(data=str(tmp_path), image_size=8)
    assert len({recipe.train_data[0][0].sum().item() for _ in range(5)}) > 1
    assert recipe.validation_data[0][0].equal(recipe.validation_data[0][0])


@pytest.mark.parametrize(("name", "count"), [("resnet18", 11_689_512), ("resnet50", 25_557_032)])
def test_resnets_have_the_published_size(name, count):
    model = networks.build(name, "", (3, 224, 224), 1000, None, 0)
    assert sum(parameter.numel() for parameter in model.parameters()) == count
    assert model(torch.zeros(2, 3, 65, 65)).shape == (2, 1000)


def tree(root, folders):
    """Each folder gets an image, unless its name ends with a file's."""
    for name in folders.split():
        path = root / (name if "." in name else f"{name}/a.png")
        path.parent.mkdir(parents=True, exist_ok=True)
        Image.new("RGB", (8, 8)).save(path, "JPEG")
    return classifier.build(data=str(root), image_size=8)


@pytest.mark.parametrize(
    ("folders", "validates", "said"),
    [
        ("training/a training/b testing/a", True, "1 for validation in"),
        ("training_set/a training_set/b test_set/b", True, "test_set"),
        ("train/a train/b eval/a", True, "eval"),
        ("Train/a Train/b testing/a val/a", True, "ignored testing/"),
        ("seg_train/seg_train/a seg_train/seg_train/b seg_test/seg_test/a", True, "seg_test"),
        ("archive/pets/train/a archive/pets/train/b archive/pets/valid/a", True, "pets/valid"),
        ("train_small/a train_small/b val_small/a", True, "val_small"),
        ("CatsTrain/a CatsTrain/b CatsTest/a", True, "CatsTest"),
        ("trn/a trn/b tst/a", True, "tst"),
        ("TRAINSET2/a TRAINSET2/b holdout/a", True, "holdout"),
        ("train/a train/b train_val/a test/a", True, "ignored train_val/"),
        ("contest/x restraint/y", False, "of the classes contest, restraint"),
        ("pets/a pets/b", False, "of the classes a, b; none for validation"),
        ("train/a train/b test", False, "ignored test/"),
        ("a b/x.jfif", False, "2 images"),
        ("bus train", False, "of the classes bus, train"),
        ("a b c/x.heic", False, "has no class c"),
        ("a b b/notes.txt loose.png", False, "ignored 1 .txt file, 1 unlabelled .png file"),
    ],
)
def test_the_usual_trees_of_images_work_and_the_log_says_what_was_found(
    tmp_path, notices, folders, validates, said
):
    recipe = tree(tmp_path, folders)
    assert recipe.train_data.labels.tolist() == [0, 1]
    assert (recipe.validation_data is not None) == validates
    assert said in "\n".join(notices)


@pytest.mark.parametrize(
    "folders",
    [
        "learn/a learn/b testing/a",
        "training/a training/b train_set/a",
        "training/a training/b others/a",
        "train test",
        "fold1/a fold1/b fold2/a fold2/b",
        "bus train_station/north train_station/south",
        "cat/train cat/test dog/train dog/test",
    ],
)
def test_an_ambiguous_tree_is_refused(tmp_path, folders):
    with pytest.raises(BadInput, match="as train/CLASS/ and val/CLASS/"):
        tree(tmp_path, folders)


def test_classes_with_the_same_subfolders_are_accepted_under_train(tmp_path):
    recipe = tree(tmp_path, "train/a/day train/a/night train/b/day train/b/night")
    assert recipe.train_data.labels.tolist() == [0, 0, 1, 1]


@pytest.mark.parametrize("dtype", [np.float32, np.int32])
def test_an_image_whose_range_is_unknown_is_refused_and_not_read_as_black(tmp_path, dtype):
    (tmp_path / "a").mkdir()
    Image.fromarray(np.ones((8, 8), dtype)).save(tmp_path / "a/scan.tif")
    with pytest.raises(BadInput, match=r"scan\.tif has floating-point, signed or 32-bit pixels"):
        tree(tmp_path, "b").train_data[0]


@pytest.mark.parametrize(
    "names",
    [
        "x_train y_train x_valid y_valid",
        "train_x train_y test_x test_y",
        "trainX trainY testX testY",
        "training_data training_labels validation_data validation_labels",
        "x y x_eval y_eval",
    ],
)
def test_the_usual_names_in_an_npz_file_work(tmp_path, notices, names):
    arrays = dict(zip(names.split(), (PIXELS, LABELS, PIXELS[:2], LABELS[:2]), strict=True))
    np.savez(tmp_path / "a.npz", **arrays, extra=LABELS)
    recipe = classifier.build(data=str(tmp_path / "a.npz"))
    assert (len(recipe.train_data), len(recipe.validation_data)) == (6, 2)
    assert notices[0].endswith("for validation; ignored extra")
