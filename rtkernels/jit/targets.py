"""Which CUBINs run on which GPUs."""

import re

_ON_ITS_OWN = "sm_87"  # Jetson Orin, for which NVIDIA promises no binary compatibility with the rest of sm_8x


def compatible(arch: str) -> list[str]:
    """The targets whose CUBINs run on a GPU that asks for `arch`, the best first.

    A CUBIN runs on later GPUs of its major version. From sm_100 on, so does one for the *f*amily, such as sm_100f,
    whereas one for sm_100a runs on sm_100 *a*lone.
    """
    found = re.fullmatch(r"sm_(\d+)(\d)", arch)
    if not found or arch == _ON_ITS_OWN:
        return [arch]
    major, minor = int(found[1]), int(found[2])
    own, suffixes = ([arch, f"{arch}a"], ("f", "")) if major >= 10 else ([arch], ("",))
    earlier = [f"sm_{major}{number}{suffix}" for number in range(minor, -1, -1) for suffix in suffixes]
    return [target for target in dict.fromkeys(own + earlier) if target != _ON_ITS_OWN]
