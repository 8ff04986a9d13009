import sys

import numpy as np
import pytest
import torch
from PIL import Image

from trainer_app.errors import Failed, Refused
from trainer_app.recipes.images import LabelledImages, read_image
from trainer_app.recipes.images.module import ImageClassifier


@pytest.fixture
def folder(tmp_path):
    root = tmp_path / "my images"
    for name, colour in {"rosé wine": "red", "sky": "blue", ".cache": "black"}.items():
        (root / name / "more").mkdir(parents=True)
        for file in ("a b.PNG", "é.JPG", "more/c.webp", "more/d.bmp", "._e.png"):
            Image.new("RGB", (20, 12), colour).save(root / name / file)
        (root / name / "Thumbs.db").write_bytes(b"junk")
    return root


@pytest.mark.slow
def test_digits_pass_97_percent(recipe, trainer):
    model, data = recipe("experiment=digits")
    fit = trainer(max_epochs=data.data.fallback.max_epochs)
    fit.fit(model, data)
    assert fit.callback_metrics["val/acc"] > 0.97


def test_every_digit_is_held_out_in_equal_share():
    labels = torch.tensor([label for _, label in LabelledImages(split="val")])
    assert all(25 <= count <= 29 for count in labels.bincount(minlength=10))


def test_augmentation_follows_the_global_seed_in_training_only():
    def draw(images, seed):
        torch.manual_seed(seed)
        return images[0][0]

    train, val = LabelledImages(), LabelledImages(split="val")
    assert torch.equal(draw(train, 1), draw(train, 1))
    assert not torch.equal(draw(train, 1), draw(train, 2))
    assert torch.equal(draw(val, 1), draw(val, 2))


def test_an_ordinary_folder_trains_and_its_classes_are_saved(recipe, trainer, folder, tmp_path):
    overrides = ["experiment=images", f"data.path='{folder}'", "data.image_size=8"]
    model, data = recipe(*overrides)
    assert sum(len(data.loader(split).dataset) for split in ("train", "val", "test")) == 8
    fit = trainer(max_epochs=8)
    fit.fit(model, data)
    fit.save_checkpoint(tmp_path / "last.ckpt")
    reloaded = ImageClassifier.load_from_checkpoint(tmp_path / "last.ckpt", weights_only=True)
    images = torch.stack([read_image(str(folder / name / "é.JPG"), 8) * 2 - 1 for name in ("rosé wine", "sky")])
    assert [reloaded.hparams["classes"][best] for best in reloaded(images).argmax(1)] == ["rosé wine", "sky"]
    torch.testing.assert_close(reloaded(images[:1]), reloaded.train()(images)[:1])

    (folder / "sky").rename(folder / "air")
    with pytest.raises(Refused, match="differ in air, sky"):
        trainer().validate(*recipe(*overrides), ckpt_path=tmp_path / "last.ckpt")


@pytest.mark.parametrize(
    ("image", "grey"),
    [
        (Image.new("L", (5, 9), 51), 0.2),
        (Image.new("1", (5, 9), 1), 1),
        (Image.new("CMYK", (5, 9), (204, 204, 204, 0)), 0.2),
        (Image.new("RGBA", (5, 9), (0, 0, 0, 204)), 0.2),
        (Image.new("LA", (5, 9), (0, 0)), 1),
        (Image.fromarray(np.full((9, 5), 13107, np.uint16)), 0.2),
    ],
)
def test_every_mode_becomes_rgb(tmp_path, image, grey):
    file = str(tmp_path / ("x.tif" if image.mode == "CMYK" else "x.png"))
    image.save(file)
    torch.testing.assert_close(read_image(file, 4), torch.full((3, 4, 4), float(grey)))


def test_exif_rotation_is_applied(tmp_path):
    image, exif = Image.new("L", (16, 16)), Image.Exif()
    image.paste(255, (0, 0, 8, 16))
    exif[0x0112] = 6  # The stored left is the top.
    image.save(tmp_path / "x.jpg", exif=exif)
    assert read_image(str(tmp_path / "x.jpg"), 2)[0].round().tolist() == [[1, 1], [0, 0]]


@pytest.mark.parametrize("kept", [0, 50])
def test_a_corrupt_image_is_named(folder, kept):
    file = folder / "rosé wine" / "a b.PNG"
    file.write_bytes(file.read_bytes()[:kept])
    with pytest.raises(Failed, match="Sample 0 of the train split: .*rosé wine/a b.PNG"):
        LabelledImages(folder)[0]


@pytest.mark.parametrize(
    ("names", "cause"), [(["cat"], "1 of the 2"), (["train", "val"], "splits"), (["cat", "dog"], "cat has no image")]
)
def test_a_folder_without_classes_is_refused(tmp_path, names, cause):
    for name in names:
        (tmp_path / name).mkdir()
    with pytest.raises(Refused, match=f"data.path.*{cause}"):
        LabelledImages(tmp_path)


def test_a_missing_extra_is_named(monkeypatch):
    monkeypatch.setitem(sys.modules, "sklearn.datasets", None)
    with pytest.raises(Refused, match=r'pip install "\.\[images\]"'):
        LabelledImages()
