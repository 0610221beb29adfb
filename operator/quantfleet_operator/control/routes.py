"""Reads a resource's Gateway routes, for the few resources that have any."""

from http import HTTPStatus

from quantfleet_api.devices import REVISION_LABEL
from quantfleet_operator.control.cache import controller_of, key_of
from quantfleet_operator.control.family import Family
from quantfleet_operator.kube.client import ApiError, Client
from quantfleet_operator.kube.kinds import ROUTES, SERVICE
from quantfleet_operator.kube.naming import MANAGED_BY, MANAGED_BY_LABEL, service_name_for
from quantfleet_operator.kube.objects import KubeObject


class LiveRoutes:
    def __init__(self) -> None:
        self.ours: dict[str, KubeObject] = {}
        """By kind, and empty where there is none. A kind that cannot be read is left out."""
        self.foreign: set[str] = set()
        """The kinds of which someone else's route has the name."""

    @classmethod
    async def of(cls, client: Client, family: Family) -> "LiveRoutes":
        found, metadata = cls(), family.resource["metadata"]
        for kind in ROUTES.values() if _may_have_routes(family) else ():
            try:
                # Unlike a get, a list tells a missing kind from a missing object.
                named = f"metadata.name={service_name_for(metadata['name'])}"
                routes = await client.select(kind, family.key.namespace, named)
            except ApiError as error:
                if error.status in (HTTPStatus.NOT_FOUND, HTTPStatus.FORBIDDEN):
                    continue
                raise
            found.ours[kind.name] = {}
            for route in routes:
                labelled = route["metadata"].get("labels", {}).get(MANAGED_BY_LABEL) == MANAGED_BY
                owner = controller_of(route).get("uid")
                if owner == metadata["uid"] or (not owner and labelled and key_of(kind, route) == family.key):
                    found.ours[kind.name] = route
                else:
                    found.foreign.add(kind.name)
        return found


def _may_have_routes(family: Family) -> bool:
    """A revision's own Service is deleted only after the routes, so it tells of routes that must go."""
    if "route" in (family.resource["spec"] or {}).get("serving", {}):
        return True
    services = [entry for (kind, _), entry in family.members.items() if kind is SERVICE]
    return len(services) > 1 and any(
        REVISION_LABEL in entry.read()["body"]["metadata"]["labels"] for entry in services
    )
