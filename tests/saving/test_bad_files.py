"""Files that must be refused, and saves that must leave the earlier file alone."""

import contextlib
import copy
import errno
import hashlib
import io
import json
import os
import pickle
import random
import re
import stat
import warnings
import zipfile
from dataclasses import replace
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import pytest
import specimens

import jaxreg
from jaxreg import FormatError, InputError
from jaxreg.formula.expressions import Call, Column

SPECIMENS = Path(__file__).parent / "version1"


@pytest.fixture
def path(tmp_path):
    return tmp_path / "model.jaxreg"


@pytest.fixture
def fit():
    return jaxreg.load(SPECIMENS / "fit.jaxreg")


def opened(name):
    with zipfile.ZipFile(SPECIMENS / f"{name}.jaxreg") as archive:
        members = {name: archive.read(name) for name in archive.namelist()}
    return json.loads(members.pop("jaxreg.json")), members


def rewrite(path, manifest, members, sign=True, compression=zipfile.ZIP_STORED):
    """Write a file as the guide describes it, with new checksums or the old ones."""
    text = manifest if isinstance(manifest, str) else json.dumps(manifest, indent=1)
    members = {"jaxreg.json": text.encode(), **members}
    if sign:
        names = sorted(members.keys() - {"SHA256SUMS"})
        sums = (f"{hashlib.sha256(members[name]).hexdigest()}  {name}\n" for name in names)
        members["SHA256SUMS"] = "".join(sums)
    with zipfile.ZipFile(path, "w", compression) as archive:
        for name, content in members.items():
            archive.writestr(name, content)
    return path


def npy(array):
    buffer = io.BytesIO()
    np.save(buffer, array)
    return buffer.getvalue()


def header_only(shape, descr="<f8"):
    buffer = io.BytesIO()
    header = {"descr": descr, "fortran_order": False, "shape": shape}
    np.lib.format.write_array_header_1_0(buffer, header)
    return buffer.getvalue()


@pytest.mark.parametrize("descr", ["<f8", "|V0", ()])
@pytest.mark.parametrize(
    "shape", [(10**15,), (2**63,), (10**30,), (2**62, 4), (0, 2**62), (-1, 3), (True,), (1,) * 99]
)
def test_an_absurd_array_header_is_refused(shape, descr, path):
    manifest, members = opened("fit")
    for name in ("coef", "intercept", "status", "aliased"):
        with pytest.raises(FormatError, match=r"fit[./]\w+"):
            jaxreg.load(
                rewrite(path, manifest, members | {f"fit/{name}.npy": header_only(shape, descr)})
            )


def test_a_file_written_from_the_guide_loads_in_either_byte_order(path):
    manifest, members = opened("fit")
    members["fit/coef.npy"] = npy(np.arange(6, dtype=">f8").reshape(2, 3))
    loaded = jaxreg.load(rewrite(path, manifest | {"note": "ignored"}, members))
    assert loaded.coef.tolist() == [[0, 1, 2], [3, 4, 5]]


def test_a_truncated_file_is_refused(path):
    content = (SPECIMENS / "fit.jaxreg").read_bytes()
    for length in [*range(50), *range(50, len(content), 13), len(content) - 1]:
        path.write_bytes(content[:length])
        with pytest.raises(FormatError, match="truncated" if length else "is empty"):
            jaxreg.load(path)


def test_no_flipped_bit_changes_a_model_unnoticed(path, fit):
    content, refused = (SPECIMENS / "fit.jaxreg").read_bytes(), 0
    for position in range(0, len(content), 3):
        damaged = bytearray(content)
        damaged[position] ^= 1 << position % 8
        path.write_bytes(damaged)
        try:
            # Some of the archive's own fields, such as dates, mean nothing.
            assert pickle.dumps(jaxreg.load(path)) == pickle.dumps(fit)
        except FormatError:
            refused += 1
    assert refused > 0.8 * len(content) / 3


def test_foreign_files_are_named_as_such(path, fit):
    arrays = io.BytesIO()
    np.savez(arrays, coef=fit.coef)
    for content in (b"x,y\n1,2\n", b"{}", npy(fit.coef), arrays.getvalue()):
        path.write_bytes(content)
        with pytest.raises(FormatError, match=r"model\.jaxreg': it was not written by jaxreg"):
            jaxreg.load(path)
    path.write_bytes(pickle.dumps(fit))
    with pytest.raises(FormatError, match="looks like a pickle"):
        jaxreg.load(path)
    with pytest.raises(FileNotFoundError):
        jaxreg.load(path.with_name("absent"))


def test_a_newer_file_asks_for_an_upgrade(path):
    rewrite(path, {"format": "jaxreg", "version": 99}, {}, sign=False)
    with pytest.raises(FormatError, match=r"version 99, .* Upgrade jaxreg"):
        jaxreg.load(path)


def test_an_edited_file_is_refused(path):
    manifest, members = opened("fit")
    jaxreg.load(rewrite(path, manifest, members, sign=False))
    edits = [
        (manifest | {"fit": manifest["fit"] | {"model": "baseline"}}, members),
        (manifest, members | {"fit/coef.npy": npy(np.zeros((2, 3)))}),
        (manifest, {name: members[name] for name in members.keys() - {"SHA256SUMS"}}),
    ]
    for edit in edits:
        with pytest.raises(FormatError, match="changed after it was saved"):
            jaxreg.load(rewrite(path, *edit, sign=False))
    with pytest.raises(FormatError, match="repacked"):
        jaxreg.load(rewrite(path, manifest, members, compression=zipfile.ZIP_DEFLATED))


class Marker:
    """Unpickling this makes a folder."""

    def __init__(self, folder):
        self.folder = folder

    def __reduce__(self):
        return os.mkdir, (str(self.folder),)


@pytest.mark.parametrize(
    ("array", "complaint"),
    [
        (lambda folder: npy(np.array([Marker(folder)])), "not an array of numbers"),
        (lambda _: npy(np.zeros((3, 3))), r"fit.coef has shape \(3, 3\), but needs shape \(2, 3\)"),
        (lambda _: npy(np.zeros((2, 3), complex)), "fit.coef has type complex128"),
    ],
)
def test_a_wrong_array_is_refused_despite_right_checksums(array, complaint, path):
    manifest, members = opened("fit")
    members["fit/coef.npy"] = array(path.with_name("marker"))
    with pytest.raises(FormatError, match=complaint):
        jaxreg.load(rewrite(path, manifest, members))
    assert not path.with_name("marker").exists()


def test_nothing_in_a_formula_is_run(path):
    code = f"__import__('os').mkdir({str(path.with_name('marker'))!r})"
    manifest, members = opened("multiclass")
    rows = specimens.simulate(5, seed=1)
    expected = jaxreg.load(SPECIMENS / "multiclass.jaxreg").predict_proba(rows)
    manifest["formula"]["text"] = manifest["formula"]["offsets"][0]["name"] = code
    assert jaxreg.load(rewrite(path, manifest, members)).predict_proba(rows).equals(expected)

    with pytest.raises(FormatError, match="frames is 'os'"):
        jaxreg.load(rewrite(path, manifest | {"frames": "os"}, members))
    call = manifest["formula"]["offsets"][0]["expression"]
    for call["function"] in ("eval", "np.load", code):
        with pytest.raises(FormatError, match=r"offsets\[0\].expression.function is .* one of"):
            jaxreg.load(rewrite(path, manifest, members))
    assert not path.with_name("marker").exists()


def test_endless_nesting_is_refused(path):
    with pytest.raises(FormatError, match="nested too deeply"):
        jaxreg.load(rewrite(path, "[" * 100_000, {}))


def places(node, place=()):
    yield place
    if isinstance(node, dict | list):
        for key in node if isinstance(node, dict) else range(len(node)):
            yield from places(node[key], (*place, key))


@pytest.mark.parametrize("name", ["bases", "functions", "binary", "multiclass"])
def test_a_wrong_record_gives_a_clear_error_or_a_working_model(name, path):
    original, members = opened(name)
    rng, rows = random.Random(0), specimens.simulate(5, seed=1)
    values = [None, True, -1, 0, 2, 10**400, 0.5, "a", "g", [], {}, ["x"], {"$float": "nan"}]
    spots, refused = list(places(original))[1:], 0
    for *parents, key in rng.choices(spots, k=120):
        node = manifest = copy.deepcopy(original)
        for parent in parents:
            node = node[parent]
        if rng.random() < 0.25:
            del node[key]
        else:
            node[key] = rng.choice(values)
        try:
            model = jaxreg.load(rewrite(path, manifest, members))
        except FormatError:
            refused += 1
            continue
        with warnings.catch_warnings(action="ignore"), contextlib.suppress(InputError):
            assert len(model.predict(rows)) == len(rows)
    assert refused > 60


def test_what_cannot_be_loaded_is_not_saved(path, fit):
    model = jaxreg.load(SPECIMENS / "multiclass.jaxreg")
    response = replace(model.specification.response, expression=Call("eval", (Column("a"),)))
    unlisted = replace(model, specification=replace(model.specification, response=response))
    narrow = replace(fit, params=jax.tree.map(lambda x: x.astype(jnp.bfloat16), fit.params))
    cases = {
        "function is 'eval'": lambda: jaxreg.save(path, unlisted),
        "has type bfloat16": lambda: jaxreg.save(path, narrow),
        "but is a Params": lambda: jaxreg.save(path, fit.params),
        "path comes first": lambda: jaxreg.save(fit, path),
        "is traced": lambda: jax.jit(lambda fit: jaxreg.save(path, fit))(fit),
    }
    for complaint, attempt in cases.items():
        with pytest.raises(InputError, match=complaint):
            attempt()
    assert list(path.parent.iterdir()) == []


@pytest.mark.parametrize("failure", [OSError(errno.ENOSPC, "No space left"), KeyboardInterrupt()])
def test_a_failed_save_leaves_the_earlier_file_and_nothing_else(failure, path, fit, monkeypatch):
    def fail(_):
        raise failure

    path.write_text("earlier")
    monkeypatch.setattr(os, "fsync", fail)
    with pytest.raises(type(failure)):
        jaxreg.save(path, fit)
    assert list(path.parent.iterdir()) == [path]
    assert path.read_text() == "earlier"


def test_saving_keeps_permissions_and_links(path, fit):
    ordinary, link = path.with_name("ordinary"), path.with_name("latest")
    ordinary.touch()
    jaxreg.save(path, fit)
    assert path.stat().st_mode == ordinary.stat().st_mode
    path.chmod(0o600)
    link.symlink_to(path)
    jaxreg.save(link, jaxreg.load(SPECIMENS / "batch.jaxreg"))
    assert link.is_symlink()
    assert jaxreg.load(path).model == "logistic"
    assert stat.S_IMODE(path.stat().st_mode) == 0o600


def test_a_bad_destination_is_named_and_left_alone(path, fit, monkeypatch):
    with pytest.raises(FileNotFoundError, match=re.escape(str(path / "inner"))):
        jaxreg.save(path / "inner", fit)
    with pytest.raises(IsADirectoryError):
        jaxreg.save(path.parent, fit)
    os.mkfifo(pipe := path.with_name("pipe"))
    with pytest.raises(OSError, match="Not a regular file"):
        jaxreg.save(pipe, fit)
    path.write_text("protected")
    # The superuser may write any file, whatever its mode.
    monkeypatch.setattr(os, "access", lambda *_: False)
    with pytest.raises(PermissionError):
        jaxreg.save(path, fit)
    assert path.read_text() == "protected"
