from pathlib import Path

import docx
import pytest
from assertions import raises_input_error

import floodfan
from floodfan.reports.document import word
from floodfan.utils.errors import UnusedInputWarning
from floodfan.utils.messages import Message, using_language

SCHEME_DIRECTORY = Path(__file__).parents[1] / "stored" / "format_3" / "scheme"


@pytest.fixture(scope="module")
def stored_scheme():
    return floodfan.load(SCHEME_DIRECTORY)


@pytest.fixture
def stub_renderer(monkeypatch):
    """Return a list of functions that the renderer calls before it returns b"new"."""
    callbacks = []

    def render_docx(document, progress):
        for callback in callbacks:
            callback()
        return b"new"

    monkeypatch.setattr("floodfan.reports.document.scheme.build_scheme_document", lambda scheme, progress: None)
    monkeypatch.setattr(word, "render_docx", render_docx)
    return callbacks


@pytest.mark.filterwarnings("ignore::floodfan.utils.errors.UnusedInputWarning")  # without a Chinese font
def test_command_writes_a_chinese_document_with_its_figures(run_command, tmp_path):
    path = tmp_path / "new" / "方案.docx"
    exit_code, _, errors = run_command("document", SCHEME_DIRECTORY, "--out", path, "--language", "zh")
    assert exit_code == 0, errors
    document = docx.Document(str(path))
    assert document.core_properties.title == "合成 synthetic洪水预报方案"
    assert Message("document.use_not_converged").render("zh") in [paragraph.text for paragraph in document.paragraphs]
    assert len(document.inline_shapes) == 13
    assert all(shape._inline.docPr.get("descr") for shape in document.inline_shapes)


def test_existing_file_is_replaced_only_with_overwrite(run_command, stub_renderer, tmp_path):
    path = tmp_path / "scheme.docx"
    path.write_bytes(b"edited")
    assert run_command("document", SCHEME_DIRECTORY, "--out", path)[0] == 2
    assert run_command.error_codes == ["document.file_exists"]
    assert path.read_bytes() == b"edited"
    assert run_command("document", SCHEME_DIRECTORY, "--out", path, "--overwrite")[0] == 0
    assert path.read_bytes() == b"new"


def test_file_that_appears_during_rendering_is_kept(stored_scheme, stub_renderer, tmp_path):
    path = tmp_path / "scheme.docx"
    stub_renderer.append(lambda: path.write_bytes(b"edited"))
    with raises_input_error("document.file_exists"):
        floodfan.write_document(stored_scheme, path)
    assert path.read_bytes() == b"edited"


def test_failed_write_leaves_the_previous_file_alone(stored_scheme, stub_renderer, tmp_path, monkeypatch):
    def raise_disk_full(path):
        raise OSError(28, "No space left on device")

    path = tmp_path / "scheme.docx"
    path.write_bytes(b"edited")
    monkeypatch.setattr("floodfan.utils.atomic_write.sync_file", raise_disk_full)
    with raises_input_error("utils.write_failed"):
        floodfan.write_document(stored_scheme, path, overwrite=True)
    assert {file.name: file.read_bytes() for file in tmp_path.iterdir()} == {"scheme.docx": b"edited"}


@pytest.mark.parametrize(
    ("name", "expected_code"), [("a.doc", "document.suffix_invalid"), ("", "utils.output_is_directory")]
)
def test_invalid_path_is_refused(stored_scheme, tmp_path, name, expected_code):
    with raises_input_error(expected_code):
        floodfan.write_document(stored_scheme, tmp_path / name, overwrite=True)


def test_directory_name_is_not_a_scheme(tmp_path):
    with raises_input_error("document.scheme_required", type_name="str"):
        floodfan.write_document("scheme", tmp_path / "scheme.docx")


def test_missing_chinese_font_is_reported(stored_scheme, stub_renderer, tmp_path, monkeypatch):
    monkeypatch.setattr("floodfan.reports.document.word_images.find_chinese_font", tuple)
    with using_language("zh"), pytest.warns(UnusedInputWarning):
        floodfan.write_document(stored_scheme, tmp_path / "scheme.docx")
