"""`gpucompat check --python`, against a real fault that a script's import brings."""

import sys


def test_another_python_names_the_import_of_a_script_that_shadows_cudnn(project, cv2_beside_an_old_cudnn):
    project.write("my app/augment.py", "import cv2\nflip = cv2.flip")
    project.write("my app/train.py", "import json\nfrom augment import flip\nimport torch\nraise SystemExit('it ran')")
    name = "conv3d_ddp-cuda-float16-heuristic"
    result = project.cli("check", "--python", sys.executable, name, "--preload=my app/train.py", "--report=report.json")
    finding = result.finding(name)
    assert result.code == 1 and (finding["cause"], finding["culprit"]) == ("library-shadowed", "cv2")
