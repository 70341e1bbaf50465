"""Install nextok from a wheel, an sdist and a git URL, and generate text outside the checkout."""

import os
import subprocess
import sys
import tempfile
import venv
from pathlib import Path

CHECKOUT = Path(__file__).resolve().parent.parent


def main():
    with tempfile.TemporaryDirectory() as temporary:
        folder = Path(temporary)
        subprocess.run([sys.executable, "-m", "build", "--outdir", folder, CHECKOUT], check=True)
        sources = [*folder.glob("*.whl"), *folder.glob("*.tar.gz"), f"git+{CHECKOUT.as_uri()}"]
        assert len(sources) == 3
        for index, source in enumerate(sources):
            environment = folder / str(index)
            venv.create(environment, with_pip=True)
            scripts = environment / ("Scripts" if os.name == "nt" else "bin")
            subprocess.run([scripts / "pip", "install", "-q", source], check=True)
            command = [scripts / "nextok", "chat", "What is the capital of France?"]
            answer = subprocess.check_output(command, cwd=folder, text=True)
            assert "Paris" in answer, answer
            explain = [
                scripts / "nextok",
                "explain",
                "Hi",
                "--max-new-tokens",
                "1",
                "--html",
                "a.html",
            ]
            subprocess.run(explain, cwd=folder, check=True, stdout=subprocess.DEVNULL)
            assert list(environment.rglob("nextok/server/**/*.html"))
            assert not list(environment.rglob("site-packages/torch"))
            print(f"{source}: {answer}")


if __name__ == "__main__":
    main()
