"""The docs match the code, and their commands work as they stand."""

import os
import pkgutil
import re
import subprocess
import sys
from pathlib import Path

import httpx
import openpyxl
import pytest

from benchmarks.server import server_process
from tests.docs.generated import PAGES, ROOT, refreshed
from tests.pictures.models import REAL_MODEL, sign
from tests.serving import CHAT_MODEL

each_page = pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)


@each_page
def test_generated_parts_are_current(page):
    assert page.read_text() == refreshed(page.read_text()), "run `make docs`"


@each_page
def test_links_lead_somewhere(page):
    for path, anchor in re.findall(r"\]\(([\w./-]*)#?([\w-]*)\)", page.read_text()):
        target = page.parent / path if path else page
        assert target.exists(), path
        if anchor:
            headings = re.findall(r"^#+ (.*)", target.read_text().lower(), re.M)
            assert anchor in [re.sub(r"[^\w -]", "", each).replace(" ", "-") for each in headings]


def test_the_architecture_names_files_that_exist():
    names = re.findall(r"`([\w/]+(?:\.py|/))`", (ROOT / "docs/architecture.md").read_text())
    paths = [f"/{path}" + "/" * path.is_dir() for path in (ROOT / "app").rglob("*")]
    missing = [
        name
        for name in names
        if not ((ROOT / name).exists() or any(path.endswith(f"/{name}") for path in paths))
    ]
    assert (len(names) > 50, missing) == (True, [])


@pytest.mark.slow
def test_the_public_names_exist():
    section = (ROOT / "docs/python.md").read_text().partition("## Public names")[2]
    names = re.findall(r"`(tokenmill\.[\w.]+)`", section.partition("\n## ")[0])
    assert len([pkgutil.resolve_name(name) for name in names]) >= 20


def page_text(name):
    """A page, or after a `#` one section of it."""
    path, _, heading = name.partition("#")
    text = (ROOT / path).read_text()
    return text.partition(f"\n## {heading}\n")[2].partition("\n## ")[0] if heading else text


def run_commands(name, folder, url=""):
    """What the page's local commands print, one after another."""
    blocks = re.findall(r"```sh\n(.*?)```", page_text(name), re.S)
    commands = re.findall(r"^(?:curl|printf|tokenmill) .*", "".join(blocks), re.M)
    assert commands
    script = "\n".join(commands).replace("http://127.0.0.1:8080", url)
    script = "set -e\n" + script.replace("curl ", "curl --silent --fail-with-body ")
    path = f"{Path(sys.executable).parent}:{os.environ['PATH']}"
    return subprocess.check_output(
        script, shell=True, cwd=folder, env=os.environ | {"PATH": path}, text=True
    )


def shown_output(name):
    return re.search(r"```json\n(.*?)\n```", (ROOT / name).read_text(), re.S)[1]


@pytest.mark.slow
def test_make_run_answers_the_documented_requests(tmp_path):
    make_run = ("sh", "-c", f"PORT=0 exec make --directory '{ROOT}' run", "sh")
    with server_process("the default", command=make_run) as server:
        try:
            output = run_commands("README.md#Generate text", tmp_path, server.url)
            assert output.startswith(shown_output("README.md"))
            program = re.search(r"```python\n(.*?)```", page_text("README.md#Agents"), re.S)[1]
            program = program.replace("http://127.0.0.1:8080", server.url)
            output = subprocess.check_output([sys.executable, "-c", program], text=True)
            assert program.rstrip().endswith(f"# {output.strip()}")
            assert '{\\"name\\": ' in run_commands("docs/api.md", tmp_path, server.url)
            assert "8 completed" in run_commands("docs/operations.md", tmp_path, server.url)
            printed = server.wait_for(r"  (curl .*)")[1]
            assert "Paris" in subprocess.check_output(printed, shell=True, text=True)
        finally:
            server.process.terminate()  # make passes this on, as it could not a kill
            server.process.wait()


@pytest.mark.slow
def test_the_memory_page(tmp_path):
    options = {"backend": "memory", "generation_defaults": '{"update_rule": "associative"}'}
    with server_process(CHAT_MODEL, data_dir=tmp_path, threads=1, **options) as server:
        output = run_commands("docs/memory.md", tmp_path, server.url)
        httpx.delete(f"{server.url}/memories/ada").raise_for_status()
        chats = run_commands("README.md#Memory", tmp_path, server.url)
    assert "Biscuit" in re.findall(r'"content":"(.*?)"}', chats)[1]
    assert "Biscuit" in re.findall(r'"generated_text":"(.*?)"}', output)[1]
    assert '{"id":3,"text":"I work as a nurse."' in output


@pytest.mark.slow
def test_the_pictures_page(tmp_path):
    sign("DANGER", "white", (640, 240)).save(tmp_path / "photo.jpg")
    programs = re.findall(r"```python\n(.*?)```", (ROOT / "docs/pictures.md").read_text(), re.S)
    with server_process(REAL_MODEL, max_picture_tokens=64) as server:
        program = "\n".join(programs).replace("http://127.0.0.1:8080", server.url)
        output = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert ["DANGER" in line.upper() for line in output.splitlines()] == [True, True]


@pytest.mark.slow
def test_the_batch_page(tmp_path, monkeypatch):
    monkeypatch.setenv("MAX_PICTURE_TOKENS", "64")
    (tmp_path / "photos").mkdir()
    sign("CAT", "white", (640, 240)).save(tmp_path / "photos/cat.jpg")
    run_commands("docs/batch.md", tmp_path)
    assert '"picture_sha256"' in (tmp_path / "answers.jsonl").read_text()
    assert (tmp_path / "german.jsonl").read_text().strip() == shown_output("docs/batch.md")


@pytest.mark.slow
def test_the_programs_that_replace_a_pipeline_and_a_wrapper():
    programs = re.findall(r"```python\n(.*?)```", (ROOT / "docs/migrating.md").read_text(), re.S)
    output = subprocess.check_output([sys.executable, "-c", "\n".join(programs)], text=True)
    assert re.search(r"Rome.*Tokyo.*-0\.\d+ Das Haus ist klein\.", output, re.S)


@pytest.mark.slow
def test_the_documents_page(tmp_path):
    (tmp_path / "letter.txt").write_text("Good morning.\n\n- It rains today. We drink tea.\n")
    program = re.search(r"```python\n(.*?)```", (ROOT / "docs/documents.md").read_text(), re.S)[1]
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, check=True)
    assert (tmp_path / "brief.txt").read_text() == (
        "Guten Morgen.\n\n- Es regnet heute. Wir trinken Tee.\n"
    )
    book = openpyxl.Workbook()
    for row in (
        ["Phrases for May"],
        [],
        ["Code", "English"],
        ["007", "Good morning. We drink tea."],
    ):
        book.active.append(row)
    book.save(tmp_path / "phrases.xlsx")
    run_commands("docs/documents.md", tmp_path)
    _, row = openpyxl.load_workbook(tmp_path / "german.xlsx").active.values
    assert (row[0], row[2]) == ("007", "Guten Morgen. Wir trinken Tee.")


@pytest.mark.slow
def test_the_translation_pages(tmp_path):
    page = (ROOT / "docs/translation.md").read_text()
    program, shown = re.findall(r"```(?:python|text)\n(.*?)```", page, re.S)
    assert subprocess.check_output([sys.executable, "-c", program], text=True) == shown
    run_commands("docs/translate-files.md", tmp_path)
    assert "<i>klein</i>" in (tmp_path / "film.de.srt").read_text()
