import ast
import shutil

import numpy as np
import pytest

from micl.data.cache import ArrayCache, hash_file, read_rows
from micl.errors import InputError

ENTRY = np.arange(60, dtype=np.float16).reshape(3, 20)


@pytest.fixture
def cache(tmp_path):
    return ArrayCache(root=tmp_path / "store")


@pytest.mark.parametrize("array", [ENTRY, ENTRY.T, ENTRY[0], np.zeros((0, 4), np.float32)])
def test_entry_is_found_only_under_the_same_identity(cache, array):
    cache.get_namespace("features", {"a": 1, "b": 2}).put("key", array)
    np.testing.assert_array_equal(
        cache.get_namespace("features", {"b": 2, "a": 1}).get("key"), array, strict=True
    )
    assert cache.get_namespace("features", {"a": 1, "b": 3}).get("key") is None
    assert cache.get_namespace("proposals", {"a": 1, "b": 2}).get("key") is None


@pytest.mark.parametrize("row_count", [0, 1, 48, 700])
@pytest.mark.parametrize("width", [1, 769, 2048])
def test_read_rows_equals_numpy_indexing(cache, row_count, width):
    generator = np.random.default_rng(row_count)
    array, namespace = generator.random((730, width)).astype(np.float16), cache.get_namespace("features", 0)
    rows = np.r_[729, 0, generator.integers(730, size=row_count)][:row_count]
    namespace.put("key", array)
    np.testing.assert_array_equal(read_rows(namespace.get("key"), rows), array[rows], strict=True)


def test_entry_truncated_at_any_byte_is_missing(cache):
    namespace = cache.get_namespace("features", 0)
    namespace.put("key", ENTRY)
    (file,) = cache.root.rglob("*.npy")
    content = file.read_bytes()
    for length in range(len(content)):
        file.write_bytes(content[:length])
        assert namespace.get("key") is None, length


def test_entry_is_an_npy_file_and_is_read_without_the_ast_parser(cache, monkeypatch):
    namespace = cache.get_namespace("features", 0)
    namespace.put("key", ENTRY)
    expected = np.load(namespace.get_path("key"))
    with monkeypatch.context() as patch:
        patch.delattr(ast, "parse")
        actual = namespace.get("key")
    np.testing.assert_array_equal(actual, expected, strict=True)


def test_writing_to_a_mapped_entry_does_not_modify_its_file(cache):
    namespace = cache.get_namespace("features", 0)
    namespace.put("key", ENTRY)
    namespace.get("key")[:] = 0
    np.testing.assert_array_equal(namespace.get("key"), ENTRY)


def test_size_limit_includes_existing_entries(tmp_path):
    cache = ArrayCache(1e-6, tmp_path)
    cache.reserve(900)
    cache.get_namespace("features", 0).put("key", ENTRY)
    with pytest.raises(InputError, match=r"store\.limit_gb"):
        cache.reserve(900)


def test_reservation_beyond_the_free_disk_space_is_rejected(tmp_path):
    with pytest.raises(InputError, match="MICL_CACHE"):
        ArrayCache(1e12, tmp_path).reserve(2 * shutil.disk_usage(tmp_path).total)


def test_file_hash_depends_on_the_content_and_not_the_name(tmp_path):
    for name, content in {"a": "cat", "b": "cat", "c": "dog"}.items():
        (tmp_path / name).write_text(content)
    assert hash_file(tmp_path / "a") == hash_file(tmp_path / "b") != hash_file(tmp_path / "c")
