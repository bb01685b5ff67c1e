"""How to serve. Each field is a flag of `backtrail serve`."""

from typing import Annotated

from pydantic import BeforeValidator, Field, PositiveInt

from backtrail.spec import Frozen
from backtrail.spec.option_types import Duration, Names, Numbers, Size
from backtrail.spec.spaces import Scalar
from backtrail.spec.units import split_commas

TOKEN_VARIABLE = "BACKTRAIL_TOKEN"


class ServeOptions(Frozen):
    """Everything about a server but the policy or project that it serves."""

    host: str = Field("127.0.0.1", description="Address to listen on.")
    port: int = Field(8000, ge=0, le=65_535, description="Port; 0 takes any free one.")
    log: Annotated[str, BeforeValidator(str)] | None = Field(
        None, description="Folder of the decision log. For a project: its decisions/."
    )
    reward_wait: Duration | None = Field(
        None, description="Readers of the log leave out decisions younger than this, such as 1h."
    )
    outcomes: Names = Field(
        (),
        description="Further outcomes that /reward takes, beside those the policy was trained with.",
    )
    fsync: bool = Field(False, description="Flush each write to the disk, to outlast a power cut.")
    token: str | None = Field(
        None, description=f"What callers must send. Default: ${TOKEN_VARIABLE}.", repr=False
    )
    no_token: bool = Field(False, description="Listen beyond this machine without a token.")
    sample: bool | None = Field(None, description="Draw from the policy's distribution, or not.")
    explore: float | None = Field(None, ge=0, le=1, description="Override the exploration.")
    actions: Annotated[tuple[Scalar, ...], BeforeValidator(split_commas)] = Field(
        (), description="For uniform, always:LABEL or column:NAME: the labels, as a,b,c."
    )
    action_bounds: Numbers = Field((), description="The same for a continuous action: LOW,HIGH.")
    action_table: Annotated[str, BeforeValidator(str)] | None = Field(
        None,
        description="A file of the actions on offer and their features, which is read again when it "
        "changes. Default: a project's, or else the policy's own.",
    )
    seed: int | None = Field(None, ge=0, description="Fixes the random choices.")
    max_rows: PositiveInt = Field(
        10_000, description="The most rows, or candidates, in one request."
    )
    max_body: Size = Field("32MB", description="Size of a request.")
    max_episodes: PositiveInt = Field(10_000, description="Episodes whose history is kept.")
    max_age: Duration | None = Field(
        None, description="Silence after which a history is dropped. Default: --idle, or else 1d."
    )
    poll: Duration = Field(
        "0.5s", description="Time between looks at a project's live policy and at the action table."
    )
