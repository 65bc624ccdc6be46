"""Names and messages come from users, and stay text in every format."""

import re

_LATEX = {
    **{sign: f"\\{sign}" for sign in "#$%&_{}"},
    **{sign: f"{{{sign}}}" for sign in "[]*"},  # after \\, these would be its arguments
    "\\": r"\textbackslash{}",
    "~": r"\textasciitilde{}",
    "^": r"\textasciicircum{}",
    "<": r"\textless{}",
    ">": r"\textgreater{}",
    "|": r"\textbar{}",
    "`": r"\textasciigrave{}",
    "'": r"\textquotesingle{}",
    '"': r"\texttt{\char34}",
    "±": r"$\pm$",
    "\N{MINUS SIGN}": "$-$",
}


def plain(text: str) -> str:
    """Make one line, without control characters or anything that cannot be encoded."""
    return "".join(sign if sign.isprintable() else " " for sign in text).strip()


def markdown(text: str) -> str:
    """Escape a text for Markdown."""
    return re.sub(r"[\\`*_\[\]<>|&~$#]", r"\\\g<0>", plain(text))


def latex(text: str) -> str:
    """Escape a text for LaTeX."""
    escaped = "".join(_LATEX.get(sign, sign) for sign in plain(text))
    return re.sub(r"([-,])(?=\1)", r"\1{}", escaped)  # no ligatures


def spreadsheet(text: str) -> str:
    """Keep a spreadsheet from running a cell as a formula, by a leading apostrophe."""
    text = plain(text)
    return f"'{text}" if text.startswith(("=", "+", "-", "@")) else text
