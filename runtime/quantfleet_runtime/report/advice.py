"""A thing to try after a failed gate."""

import yaml

from quantfleet_api.schema import Record


class Advice(Record):
    text: str
    yaml: str = ""
    """To merge into the manifest, where null removes a field. Empty where no field would help."""


def paste(text: str, **sections: object) -> Advice:
    return Advice(text=text, yaml=yaml.safe_dump({"spec": sections}, allow_unicode=True))
