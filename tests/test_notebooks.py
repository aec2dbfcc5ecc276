import json
import os
import re
import shutil
import subprocess
import sys
from pathlib import Path

import pytest

NOTEBOOKS = sorted((Path(__file__).parents[1] / "notebooks").glob("*.ipynb"))
MAX_NOTEBOOK_BYTES = 1_000_000
each_notebook = pytest.mark.parametrize("notebook", NOTEBOOKS, ids=lambda path: path.stem)


@each_notebook
def test_outputs_are_committed_and_small(notebook):
    text = notebook.read_text(encoding="utf-8")
    cells = [cell for cell in json.loads(text)["cells"] if cell["cell_type"] == "code"]
    outputs = [output for cell in cells for output in cell["outputs"]]
    assert [cell["execution_count"] for cell in cells] == list(range(1, len(cells) + 1))
    assert any("image/png" in output.get("data", {}) for output in outputs)
    assert all(output["output_type"] != "error" for output in outputs)
    assert len(text) < MAX_NOTEBOOK_BYTES
    assert not re.search(r"[\s'\"]/\w+/\w", text), "an output holds an absolute path"


@pytest.mark.slow
@pytest.mark.ci
@each_notebook
def test_it_runs_and_leaves_nothing_beside_itself(notebook, tmp_path, request):
    pytest.importorskip("nbmake")
    environment = os.environ | {"TMPDIR": str(tmp_path)}
    if "LFADS_SUITE_TEST_DATA" in notebook.read_text(encoding="utf-8"):
        environment["LFADS_SUITE_TEST_DATA"] = str(request.getfixturevalue("public_data").resolve())
    directory = tmp_path / "notebooks"
    directory.mkdir()
    shutil.copy(notebook, directory)
    # Jupyter's `python3` kernel is whichever Python comes first on the path.
    path = os.pathsep.join([str(Path(sys.executable).parent), os.environ["PATH"]])
    command = [sys.executable, "-m", "pytest", "--nbmake", "-p", "no:cacheprovider", notebook.name]
    subprocess.run(command, cwd=directory, env=environment | {"PATH": path}, check=True)
    assert [path.name for path in directory.iterdir()] == [notebook.name]
