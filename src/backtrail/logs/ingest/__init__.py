"""From files to episodes, in stages that can each run on part of the rows, on any machine.

1. `list_inputs` finds the files and their formats.
2. `Profile.scan` reads inputs as flat batches, and notes what their columns hold. Profiles add up.
3. `make_plan` settles roles and types from the whole profile.
4. `typed_tables` turns batches into tables of one schema. `Survey.of` notes each table's labels,
   categories and ranges. Surveys merge.
5. `settle` gives the `Facts` of the whole log, its spec among them.
6. `assemble` orders rows and cuts them into episodes. It needs together all rows that have equal
   `partition_hashes`, in any order.
"""

from backtrail.logs.ingest.assemble import assemble
from backtrail.logs.ingest.facts import Facts, settle
from backtrail.logs.ingest.inputs import Input, InputBatch, Listing, Request, list_inputs
from backtrail.logs.ingest.plan import Plan, make_plan
from backtrail.logs.ingest.profile import Profile
from backtrail.logs.ingest.spill import partition_hashes
from backtrail.logs.ingest.survey import Survey
from backtrail.logs.ingest.typed import typed_tables

__all__ = [
    "Facts",
    "Input",
    "InputBatch",
    "Listing",
    "Plan",
    "Profile",
    "Request",
    "Survey",
    "assemble",
    "list_inputs",
    "make_plan",
    "partition_hashes",
    "settle",
    "typed_tables",
]
