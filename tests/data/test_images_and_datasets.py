import io

import numpy as np
import pandas as pd
import pytest
import torch
from PIL import Image
from samples import assert_same_weights, blobs, images, net, patients
from torch.utils.data import Dataset

import feduq
from feduq.data.image_files import read_folder
from feduq.schema import encoded_rows

X, Y = images(24, channels=(3,))
ORDER = np.argsort(Y, kind="stable")
ALL_TRAIN = {"calibration_share": 0}  # files, a Dataset and arrays each hold other rows out


@pytest.fixture
def folder(tmp_path):
    for row, (x, y) in enumerate(zip(X, Y, strict=True)):
        (tmp_path / "site" / "ab"[y]).mkdir(parents=True, exist_ok=True)
        Image.fromarray(x).save(tmp_path / "site" / "ab"[y] / f"{row:02}.PNG")
    (tmp_path / "site" / ".DS_Store").write_bytes(b"x")
    return tmp_path / "site"


@pytest.mark.parametrize("cached", [0, 2**30])
def test_a_folder_trains_as_its_pixels_do_whether_cached_or_streamed(folder, monkeypatch, cached):
    monkeypatch.setattr(encoded_rows, "_CACHED_BYTES", cached)
    files, arrays = (
        feduq.fit("cnn", data, workers=2, rounds=2, **ALL_TRAIN) for data in (folder, (X[ORDER], Y[ORDER]))
    )
    assert files.classes == ["a", "b"]
    assert_same_weights(files.state_dicts()[0], arrays.state_dicts()[0])


def test_images_of_any_size_are_resized_and_predictions_name_their_files(cli, folder):
    Image.new("L", (50, 20)).save(folder / "a" / "wide.jpg")
    assert "6×6×3" in cli("fit --train site --image-size 6 --workers 2 --rounds 1 --out model")[2]
    table = pd.read_csv(io.StringIO(cli("predict model site/a")[1]))
    assert table["file"].tolist()[-2:] == ["site/a/22.PNG", "site/a/wide.jpg"]


def test_rotation_16_bits_and_transparency_are_read_as_a_viewer_shows_them(tmp_path):
    exif = Image.Exif()
    exif[0x0112] = 3  # upside down
    Image.fromarray(np.uint8([[0, 0], [0, 200]])).save(tmp_path / "1.png", exif=exif)
    Image.fromarray(np.uint16([[200 * 257, 0], [0, 0]])).save(tmp_path / "2.png")
    Image.new("RGBA", (2, 2), (0, 0, 0, 0)).save(tmp_path / "3.png")
    pixels = read_folder(tmp_path, None, False).x.load((1, 2, 2), "uint8")
    assert pixels.reshape(3, 4).tolist() == [[200, 0, 0, 0], [200, 0, 0, 0], [255] * 4]


@pytest.mark.parametrize(
    ("name", "pixels", "options", "expected"),
    [
        ("12 bits.png", np.uint16([0, 1, 4095]), {}, [0, 1, 4095]),
        ("big-endian.tif", np.array([1, 32769, 65535], ">u2"), {}, [1, 32769, 65535]),
        ("signed.tif", np.int16([-1024, 3, 3000]).view(np.uint16), {"tiffinfo": {339: 2}}, [-1024, 3, 3000]),
        ("signed bytes.tif", np.int8([-100, 0, 100]).view(np.uint8), {"tiffinfo": {339: 2}}, [-25700, 0, 25700]),
        ("32 bits.tif", np.int32([-70000, 1, 70000]), {}, [-70000, 1, 70000]),
        ("floats.tif", np.float32([-0.5, 0.25, 1000]), {}, [-0.5, 0.25, 1000]),
    ],
)
def test_deep_pixels_keep_their_precision_and_sign_on_one_scale(tmp_path, name, pixels, options, expected):
    Image.fromarray(pixels[None]).save(tmp_path / name, **options)
    x = read_folder(tmp_path, None, False).x
    np.testing.assert_allclose(257 * x.load(x.shape, x.dtype).ravel(), expected, rtol=1e-6)


def test_faint_contrast_is_learnt_from_sites_of_different_depth(tmp_path):
    rng = np.random.default_rng(0)
    for site, kind, suffix in (("a", np.uint16, "png"), ("b", np.int32, "tif")):
        for row in range(60):
            (tmp_path / site / str(row % 2)).mkdir(parents=True, exist_ok=True)
            pixels = rng.normal(30000 + 20 * (row % 2), 5, (6, 6)).astype(kind)
            Image.fromarray(pixels).save(tmp_path / site / str(row % 2) / f"{row}.{suffix}")
    comparison = feduq.compare("mlp", [tmp_path / "a", tmp_path / "b"], methods="global", rounds=5)
    comparison.save(tmp_path / "out")
    assert comparison.runs[0]["accuracy"] == 1


def test_a_stack_of_pages_is_refused_but_a_preview_is_not(tmp_path):
    page = Image.new("L", (8, 8), 70)
    page.save(tmp_path / "scan.tif", save_all=True, append_images=[Image.new("L", (2, 2))])
    assert (read_folder(tmp_path, None, False).x.as_given() == 70).all()
    page.save(tmp_path / "stack.tif", save_all=True, append_images=[page, page])
    with pytest.raises(feduq.FeduqError, match=r"stack\.tif has 3 pages"):
        read_folder(tmp_path, None, False)


def test_a_damaged_image_is_named(folder):
    (folder / "b" / "03.PNG").write_bytes((folder / "b" / "03.PNG").read_bytes()[:80])
    with pytest.raises(feduq.FeduqError, match=r"03\.PNG cannot be read"):
        feduq.fit("cnn", folder, rounds=1)


class Items(Dataset):
    def __init__(self, x, y):
        self.x, self.y, self.fetched = torch.tensor(x), y, 0

    def __len__(self):
        return len(self.y)

    def __getitem__(self, row):
        self.fetched += 1
        return self.x[row], int(self.y[row])


def test_a_dataset_trains_as_its_arrays_do_and_is_fetched_anew_each_epoch():
    x, y = blobs(40)
    dataset = Items(x, y)
    streamed, held = (feduq.fit(net, feduq.partition(data, 2), rounds=5, **ALL_TRAIN) for data in (dataset, (x, y)))
    assert_same_weights(streamed.state_dicts()[0], held.state_dicts()[0])
    assert dataset.fetched > 5 * 40
    np.testing.assert_allclose(streamed.sample(dataset), held.sample(x), atol=1e-5)


@pytest.fixture
def offline(monkeypatch, tmp_path):
    monkeypatch.setenv("HF_HUB_OFFLINE", "1")
    monkeypatch.setenv("HF_HOME", str(tmp_path / "cache"))
    return pytest.importorskip("datasets")


def test_a_hugging_face_set_of_images(offline, tmp_path):
    features = offline.Features({"image": offline.Image(), "label": offline.ClassLabel(names=["a", "b"])})
    dataset = offline.Dataset.from_dict({"image": [Image.fromarray(x) for x in X], "label": Y}, features)
    (tmp_path / "set").mkdir()
    dataset.to_parquet(tmp_path / "set" / "train.parquet")
    named, arrays = (
        feduq.fit("cnn", data, workers=2, rounds=1, **ALL_TRAIN) for data in (f"hf:{tmp_path}/set:train", (X, Y))
    )
    assert named.classes == ["a", "b"]
    assert_same_weights(named.state_dicts()[0], arrays.state_dicts()[0])


def test_a_hugging_face_table(offline, tmp_path):
    (tmp_path / "set").mkdir()
    patients(50).to_parquet(tmp_path / "set" / "test.parquet")
    named, frame = (feduq.fit("mlp", d, target="outcome", rounds=1) for d in (f"hf:{tmp_path}/set:test", patients(50)))
    assert_same_weights(named.state_dicts()[0], frame.state_dicts()[0])
