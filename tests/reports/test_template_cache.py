import pytest
from jinja2 import DictLoader, Environment

from floodfan.reports.template_cache import TemplateCache


def render_source(source, directory):
    cache = TemplateCache()
    cache.directory = str(directory)
    return Environment(loader=DictLoader({"page": source}), bytecode_cache=cache).get_template("page").render(value=1)


def test_changed_template_is_compiled_again(tmp_path):
    assert [render_source(source, tmp_path) for source in ("a{{ value }}", "b{{ value }}")] == ["a1", "b1"]
    assert len(list(tmp_path.iterdir())) == 1


def test_template_renders_without_a_writable_directory(tmp_path):
    assert render_source("{{ value }}", tmp_path / "absent") == "1"


@pytest.mark.parametrize("byte_count", [0, 15, 30, 120])
def test_truncated_file_is_ignored(tmp_path, byte_count):
    render_source("{{ value }}", tmp_path)
    [path] = tmp_path.iterdir()
    path.write_bytes(path.read_bytes()[:byte_count])
    assert render_source("{{ value }}", tmp_path) == "1"
