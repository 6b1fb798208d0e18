from fedsim.methods.registry import method_fingerprint


def test_a_methods_fingerprint_covers_the_users_files_that_it_imports(tmp_path, monkeypatch):
    monkeypatch.syspath_prepend(tmp_path)
    (tmp_path / "my_parts").mkdir()
    sources = {
        "mine.py": "import yaml, os, absent\nfrom my_parts import loss\n",
        "my_parts/__init__.py": "from . import loss\n",
        "my_parts/loss.py": "import my_rates\n",
        "my_rates.py": "import my_parts\n",
        "unrelated.py": "",
    }
    for name, source in sources.items():
        (tmp_path / name).write_text(source)
    noticed, before = [], method_fingerprint("mine.py:Mine")
    for name, source in sources.items():
        (tmp_path / name).write_text(f"{source}rate = 2\n")
        noticed.append(method_fingerprint("mine.py:Mine") != before)
        (tmp_path / name).write_text(source, newline="\r\n")
    assert noticed == [True, True, True, True, False]
