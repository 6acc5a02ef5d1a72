"""CI services obey commands that they find in a job's output. A model's names must never be one."""

import re

# A backslash after group 1 defuses each command: `##[error]` becomes `##\[error]`.
_COMMAND = re.compile(
    r"(^ *(?=::)"  # GitHub Actions: ::error::
    r"|^(?=(?:---|\+\+\+|~~~|\^\^\^) )"  # Buildkite: --- a group
    r"|##\w*(?=\[))",  # anywhere in a line: ##[error], Azure's ##vso[, ##teamcity[
    re.MULTILINE,
)


def inert(text: str) -> str:
    return _COMMAND.sub(r"\1\\", text)


def inert_json(text: str) -> str:
    """Parses to the same values. Only `##` matters, as in JSON a name never starts a line."""
    return text.replace("##", r"#\u0023")
