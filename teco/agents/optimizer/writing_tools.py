"""The arguments of the tools with which a model writes code. The model reads their docstrings and descriptions."""

from typing import Annotated, Literal

from pydantic import AfterValidator, BaseModel, BeforeValidator, Field

from teco.llm.replies import listed

# JSON can spell lone surrogates, which no file can hold.
_Code = Annotated[str, AfterValidator(lambda text: text.encode(errors="replace").decode())]
_Words = Annotated[str, BeforeValidator(lambda value: "" if value is None else str(value))]


class DescribedEdit(BaseModel):
    change: _Words = Field(default="", description="What this version changes and why, in one sentence.")
    name: _Words = Field(default="", description="What the code as a whole now does, in 2 to 4 snake_case words.")
    family: _Words = Field(default="", description="The family that fits it now.")


class TextEdit(BaseModel):
    old: _Code = Field(description="Text that stands exactly once in the current module.")
    new: _Code


class EditText(DescribedEdit):
    """Replaces exact pieces of text, in order. Cheapest for changing a few lines."""

    edits: Annotated[list[TextEdit], BeforeValidator(listed)] = Field(description="Every edit of this version.")


class ReplaceDefinitions(DescribedEdit):
    """Replaces top-level functions, classes and constants by name, and adds new ones. The rest stays."""

    code: _Code = Field(description="Whole definitions with their decorators, and any new imports.")


class ReplaceModule(DescribedEdit):
    """Replaces everything. For when most of the module changes."""

    source: _Code = Field(description="The whole module.")


class GoBack(BaseModel):
    """Makes an earlier version the current module. Edits later in the same reply apply to it."""

    version: int = Field(description="Its number. 0 is the code that you started from.")


class ReadCode(BaseModel):
    """Shows a kernel's TTGIR or PTX as it was last timed, or the Python of a function that is left out."""

    kernel: str = Field(description="The function's name.")
    form: Annotated[Literal["ttgir", "ptx", "python"], BeforeValidator(lambda value: str(value).lower())] = Field(
        default="ttgir", description="TTGIR shows layouts, conversions and pipelining; PTX the instructions."
    )
    case: int = Field(default=0, description="The case whose launch is shown.")
    page: int = Field(default=1, description="From 1.")


class Finish(BaseModel):
    """Ends the work, and keeps the best version that passed. Sent with edits, it ends once they pass."""

    reason: _Words = Field(default="", description="One sentence.")


class GiveUp(BaseModel):
    """Ends the work, if the strategy cannot apply here."""

    reason: _Words = Field(default="", description="One sentence.")


class SearchDocs(BaseModel):
    """Searches Triton's documentation. A function's full name alone gives its whole docstring."""

    query: str = Field(description="A few keywords, or a name such as tl.dot.")


class QueryStore(BaseModel):
    """Lists worked examples and dead ends from earlier runs on other kernels."""

    tags: Annotated[list[_Words], BeforeValidator(listed)] = Field(
        description="Kinds of kernel, findings or families, such as paged, too_few_programs or split_reduction."
    )


class OpenExample(BaseModel):
    """Shows a worked example's diff, and its gain and config on each shape."""

    path: _Words = Field(description="As the store listed it.")
