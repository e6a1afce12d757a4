from pathlib import Path

from setuptools import find_packages, setup

setup(
    name="tf_xopt",
    version="0.1.0",
    description="Reorders and tiles TensorFlow graphs so that they run fast within a memory limit.",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    packages=find_packages(include=["tf_xopt", "tf_xopt.*"]),
    package_data={"tf_xopt": ["py.typed"], "tf_xopt.backends": ["*.csv"], "tf_xopt.proto": ["*.pyi"]},
    python_requires=">=3.10",
    install_requires=[
        "tensorflow>=2.19,<2.23",
        "numpy",
        "protobuf>=5.26,<8",
        "absl-py",
        "opt_einsum>=3.3",
        "rich>=13",
    ],
    extras_require={
        "test": ["pytest", "pytest-xdist", "hypothesis", "pyte", "selenium"],
        "benchmark": ["matplotlib", "pykeops", "scikit-learn", "faiss-cpu", "torch==2.13.0"],
        "lint": ["ruff", "mypy", "import-linter", "types-protobuf"],
    },
    entry_points={"console_scripts": ["xopt = tf_xopt.cli.main:main"]},
)
