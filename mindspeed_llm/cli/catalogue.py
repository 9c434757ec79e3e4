"""`mindspeed-llm patches`."""

from mindspeed_llm import console, device, megatron_adaptor


def print_states(*, as_json: bool) -> None:
    rows = [
        {
            "name": patch.name,
            "state": "applied" if megatron_adaptor.is_applied(patch) else f"not needed on {device.current().name}",
            "action": patch.action,
            "target": patch.target,
            "why": patch.why,
            "until": patch.until,
        }
        for patch in megatron_adaptor.all_patches()
    ]
    name_width, state_width = (max(len(row[column]) for row in rows) for column in ("name", "state"))
    for row in rows:
        if as_json:
            print(console.json_line(row), end="")
        else:
            print(f"{row['name']:{name_width}}  {row['state']:{state_width}}  {row['action']:7}  {row['target']}")
