"""How the build's Jobs run. Nothing here changes what they build."""

from quantfleet_api.spec.pods import PodOptions


class Jobs(PodOptions):
    pass
