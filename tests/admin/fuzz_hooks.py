"""Keeps the fuzzer from offering a node one of this machine's drives."""

import schemathesis


@schemathesis.hook
def before_call(_context, case, **_):
    is_drive = case.operation.label == "POST /v1/devices" and isinstance(case.body, dict)
    if is_drive and isinstance(case.body.get("path"), str):
        case.body["path"] = "nowhere/" + case.body["path"]
