"""The cache never gives a wrong result, stays under its cap, and stops no run."""

import os
import shutil
import signal
from concurrent.futures import ThreadPoolExecutor
from dataclasses import replace

import keras
import numpy as np
import pytest
from PIL import Image

import relvit_keras as rk
from relvit_keras.data import store_features
from tests.data.files import read
from tests.helpers import small_backbone, to_numpy

pytestmark = pytest.mark.quick_on("torch")
SIZE = 32
ROW = 8 * 8 * 6 * 4  # Bytes of one photo's features.


@pytest.fixture(autouse=True)
def cache(tmp_path, monkeypatch):
    monkeypatch.setenv("RELVIT_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache"


def photos(folder, seeds):
    for seed in seeds:
        (folder / "ab"[seed % 2]).mkdir(parents=True, exist_ok=True)
        pixels = np.random.default_rng(seed).integers(0, 256, (9, 12, 3), np.uint8)
        Image.fromarray(pixels).save(folder / "ab"[seed % 2] / f"{seed}.png")
    return read(folder)


@pytest.fixture
def table(tmp_path):
    return photos(tmp_path / "photos", range(40))


@pytest.fixture
def backbone():
    backbone = small_backbone(SIZE)
    backbone.trainable = False
    return backbone


@pytest.fixture
def computed(backbone, monkeypatch):
    """How many distinct photos each batch showed the backbone."""
    counts, predict = [], backbone.predict_on_batch

    def counting(pixels):
        counts.append(len({one.tobytes() for one in pixels}))
        return predict(pixels)

    monkeypatch.setattr(backbone, "predict_on_batch", counting)
    return counts


def features(store, table):
    return np.stack([store[row.image] for row in table.records])


def assert_right(store, backbone, table):
    pixels = np.stack([rk.data.prepare_image(row.image, SIZE, "squash") for row in table.records])
    np.testing.assert_allclose(features(store, table), to_numpy(backbone(pixels)), atol=1e-5)


def files_in(cache):
    return [path for path in cache.rglob("*") if path.is_file()]


def size_of(cache):
    return sum(path.stat().st_size for path in files_in(cache))


def test_one_more_photo_computes_and_stores_only_its_own(
    backbone, table, computed, cache, tmp_path
):
    store_features(backbone, table, SIZE)
    before, more = size_of(cache), photos(tmp_path / "photos", [40])
    assert_right(store_features(backbone, more, SIZE), backbone, more)
    assert computed == [16, 16, 8, 1]
    assert size_of(cache) - before < 2 * ROW


@pytest.mark.every_backend
def test_a_photos_features_are_the_same_in_any_company(table, cache):
    backbone = rk.backbones.from_preset("tiny", SIZE, 0)
    together = features(store_features(backbone, table, SIZE), table)
    shutil.rmtree(cache)
    for step in (40, 7, 1):
        store = store_features(backbone, replace(table, records=table.records[::-step]), SIZE)
    np.testing.assert_array_equal(features(store, table), together)


def test_photos_that_are_replaced_while_they_are_stored_poison_nothing(
    backbone, table, tmp_path, monkeypatch
):
    predict, kept = backbone.predict_on_batch, shutil.copytree(table.source, tmp_path / "kept")

    def replacing(pixels):
        for row in table.records:
            Image.new("RGB", (9, 9), "white").save(row.image)
        return predict(pixels)

    with monkeypatch.context() as patch, pytest.raises(rk.InputError, match="has changed"):
        patch.setattr("relvit_keras.data.cache._CPU_BATCH_SIZE", 4)  # It reads one batch ahead.
        patch.setattr(backbone, "predict_on_batch", replacing)
        store_features(backbone, table, SIZE)
    shutil.copytree(kept, table.source, dirs_exist_ok=True)
    assert_right(store_features(backbone, table, SIZE), backbone, table)


def test_a_cache_that_is_deleted_while_it_is_filled_gives_no_zeros(
    backbone, table, cache, monkeypatch
):
    predict = backbone.predict_on_batch

    def deleting(pixels):
        for path in files_in(cache):
            path.unlink()
        return predict(pixels)

    monkeypatch.setattr(backbone, "predict_on_batch", deleting)
    assert_right(store_features(backbone, table, SIZE), backbone, table)


DAMAGE = {
    "cut off": lambda content: content[: len(content) // 2],
    "emptied": lambda content: b"",
    "zeroed": lambda content: bytes(len(content)),
    "a hole": lambda content: content[:500] + bytes(300) + content[800:],
    "shifted": lambda content: content[len(content) // 40 :],
}


@pytest.mark.parametrize("suffix", ["data", "index"])
@pytest.mark.parametrize("damage", DAMAGE)
def test_what_is_damaged_is_computed_again_and_only_once(
    damage, suffix, backbone, table, computed, cache
):
    store_features(backbone, table, SIZE)
    (path,) = cache.rglob(f"*.{suffix}")
    path.write_bytes(DAMAGE[damage](path.read_bytes()))
    assert_right(store_features(backbone, table, SIZE), backbone, table)
    computed.clear()
    store_features(backbone, table, SIZE)
    assert not computed


@pytest.mark.parametrize("damage", ["zeroed", "emptied"])
def test_damage_under_a_running_job_is_never_read_as_features(damage, backbone, table, cache):
    store = store_features(backbone, table, SIZE)
    for path in files_in(cache):
        path.write_bytes(DAMAGE[damage](path.read_bytes()))
    with pytest.raises(rk.InputError, match=r"was damaged .* --resume"):
        features(store, table)


def test_the_least_recently_used_is_dropped(backbone, computed, cache, tmp_path, monkeypatch):
    monkeypatch.setenv("RELVIT_CACHE_GB", str(25 * ROW / 1e9))
    tables = [photos(tmp_path / str(n), range(10 * n, 10 * n + 10)) for n in range(3)]
    counts = []
    for number in (0, 1, 0, 2, 0, 1):
        for path in files_in(cache):  # A file's time may be coarser than this test's steps.
            os.utime(path, (0, path.stat().st_mtime - 10))
        store_features(backbone, tables[number], SIZE)
        counts.append(sum(computed) - sum(counts))
        assert size_of(cache) <= 25 * ROW
    assert counts == [10, 10, 0, 10, 0, 10]


def test_what_a_running_job_needs_is_not_dropped(
    backbone, table, computed, cache, tmp_path, monkeypatch
):
    monkeypatch.setenv("RELVIT_CACHE_GB", str(50 * ROW / 1e9))
    running, other = store_features(backbone, table, SIZE), photos(tmp_path / "b", range(40, 80))
    assert_right(store_features(backbone, other, SIZE), backbone, other)
    assert size_of(cache) <= 50 * ROW
    computed.clear()
    store_features(backbone, table, SIZE)
    assert not computed
    assert_right(running, backbone, table)


def test_a_wrong_cap_is_named(backbone, table, monkeypatch):
    monkeypatch.setenv("RELVIT_CACHE_GB", "20 GB")
    with pytest.raises(rk.InputError, match=r"RELVIT_CACHE_GB must be .* got '20 GB'"):
        store_features(backbone, table, SIZE)


def test_a_cache_that_cannot_be_written_stops_nothing(backbone, table, cache):
    cache.write_text("a file")
    assert_right(store_features(backbone, table, SIZE), backbone, table)


def test_a_disk_that_fills_stops_nothing(backbone, table, computed):
    """No file can pass ten rows, so the store ends in the cache, temporary files and memory."""
    resource = pytest.importorskip("resource")
    assert signal.getsignal(signal.SIGXFSZ) == signal.SIG_IGN
    before = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (10 * ROW, before[1]))
    try:
        store = store_features(backbone, table, SIZE)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, before)
    assert_right(store, backbone, table)
    computed.clear()
    assert_right(store_features(backbone, table, SIZE), backbone, table)
    assert sum(computed) == 31


def test_two_jobs_at_once_share_the_work(backbone, table, computed):
    with ThreadPoolExecutor(2) as pool:
        stores = list(pool.map(lambda _: store_features(backbone, table, SIZE), range(2)))
    for store in stores:
        assert_right(store, backbone, table)
    assert sum(computed) == 40


def test_many_small_additions_keep_few_files_open(backbone, computed, tmp_path, monkeypatch):
    monkeypatch.setattr("relvit_keras.data.segments._MOST_OPEN", 1)
    for seeds in (range(20), range(20, 25), [25], [26]):
        table = photos(tmp_path / "photos", seeds)
        assert_right(store_features(backbone, table, SIZE), backbone, table)
    assert computed == [16, 4, 5, 1, 2]


def test_backbones_that_are_not_yet_built_are_told_apart(table):
    for _ in range(2):
        layers = [keras.layers.Rescaling(1 / 255), keras.layers.Conv2D(2, 4, 4)]
        backbone = keras.Sequential(layers)
        backbone.trainable = False
        assert_right(store_features(backbone, table, SIZE), backbone, table)
