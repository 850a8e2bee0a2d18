"""pyproject.toml can list packages or find them, but not both, and cuda_src/ lies outside the package."""

from setuptools import find_packages, setup

setup(packages=[*find_packages(include=["rtkernels*"]), "rtkernels.cuda_src"])
