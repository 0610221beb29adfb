"""Makes one resource's children match what was decided, with no request where they already do."""

import contextlib
from collections.abc import Iterator
from http import HTTPStatus

from quantfleet_api import KIND
from quantfleet_operator.control.cache import Cache, Entry, controller_of, key_of
from quantfleet_operator.control.family import Family
from quantfleet_operator.control.routes import LiveRoutes
from quantfleet_operator.kube.client import ApiError, Client
from quantfleet_operator.kube.drift import APPLIED_ANNOTATION, body_of, satisfies, stamp_of, stamped
from quantfleet_operator.kube.kinds import APPLIED, CLAIM_TEMPLATE, CONFIG_MAP, JOB, MODEL, POD, ROUTES, Kind
from quantfleet_operator.kube.naming import MANAGED_BY, MANAGED_BY_LABEL
from quantfleet_operator.kube.objects import KubeObject
from quantfleet_operator.plan.conditions import Standing, stalled
from quantfleet_operator.plan.ledger import LEDGER_KEY
from quantfleet_operator.plan.reasons import Reason
from quantfleet_operator.plan.reconcile import Desired
from quantfleet_operator.plan.rollouts.claims import template_name
from quantfleet_operator.plan.rollouts.contract import ServingPlan

_REFUSALS = (
    HTTPStatus.BAD_REQUEST,
    HTTPStatus.FORBIDDEN,
    HTTPStatus.REQUEST_ENTITY_TOO_LARGE,
    HTTPStatus.UNPROCESSABLE_ENTITY,
)
_MISTYPED = "failed to create typed patch object"
"""An apply with an unknown or ill-typed field gets status 500, but never passes."""


class _NameTaken(Exception):
    pass


class _NameNotYetFree(Exception):
    """A deleted namesake's child has it. A finalizer, such as a load balancer's, may keep it for long."""


class Writer:
    """Raises `ApiError` when the whole reconcile should be tried again."""

    def __init__(
        self, client: Client, cache: Cache, family: Family, routes: LiveRoutes | None = None
    ) -> None:
        self._client = client
        self._cache = cache
        self._family = family
        self._routes = routes or LiveRoutes()
        self._namespace = family.key.namespace
        self._uid = family.resource["metadata"]["uid"]
        self.obstacle: Standing | None = None
        """The first object that could not be written, for status."""
        self.decided = False
        """Whether the ledger changed."""

    async def carry_out(self, desired: Desired) -> None:
        if desired.ledger is None:
            return
        members = self._family.members.values()
        orphans = [entry for entry in members if entry.owner is None and entry.kind is not POD]
        if orphans:
            await self._require_alive()
        with self._reporting(_title(desired.ledger)):
            # A build's plan is final, but a rollout may take its next step from what it has just noted.
            await self._store_ledger(desired.ledger, news=bool(desired.serving and not desired.serving.final))
        if self.obstacle:
            return
        # Every other kind gets its owner when it is next written.
        for job in (entry for entry in orphans if entry.kind is JOB):
            patch = {"uid": job.uid, "ownerReferences": desired.ledger["metadata"]["ownerReferences"]}
            self._cache.put(
                JOB, await self._client.merge(JOB, self._namespace, job.name, {"metadata": patch})
            )
        for name in desired.delete_jobs:
            await self._delete(self._family.members[JOB, name])
        if desired.build and desired.build.create:
            with self._reporting(_title(desired.build.create)):
                await self._create(JOB, desired.build.create, news=False)
        if desired.serving:
            await self._serve(desired.serving)

    async def _require_alive(self) -> None:
        """`kubectl delete --cascade=orphan` frees the children, which may be seen before the deletion is."""
        live = await self._client.get(MODEL, self._namespace, self._family.resource["metadata"]["name"])
        if live is None or live["metadata"]["uid"] != self._uid or "deletionTimestamp" in live["metadata"]:
            raise ApiError(HTTPStatus.NOT_FOUND, "the resource is being deleted")

    async def _serve(self, plan: ServingPlan) -> None:
        for name, annotations in plan.annotate_pods.items():
            with contextlib.suppress(ApiError):
                patch = {"metadata": {"annotations": annotations}}
                self._cache.put(POD, await self._client.merge(POD, self._namespace, name, patch))
        lacking = await self._claim_templates(plan) if plan.reads_slices else set()
        for obj in plan.objects:
            if lacking and self._is_new_user(obj, lacking):
                continue
            with self._reporting(_title(obj)):
                await self._apply(APPLIED[obj["kind"]], stamped(obj), news=not plan.final)
        if not plan.objects:
            # Such a plan knows of no revision. Whatever exists all the same may be serving.
            return
        await self._route(plan)
        wanted = {(obj["kind"], obj["metadata"]["name"]) for obj in plan.objects}
        for (kind, name), entry in self._family.members.items():
            unwanted = kind.name in APPLIED and (kind.name, name) not in wanted and entry.owner == self._uid
            if unwanted or (kind is POD and name in plan.delete_pods):
                await self._delete(entry)

    async def _claim_templates(self, plan: ServingPlan) -> set[str]:
        """The names of those that are not in place. Their kind may be missing, so the cache has none."""
        lacking = set()
        for template in plan.claim_templates:
            name = template["metadata"]["name"]
            lacking.add(name)
            with self._reporting(_title(template)):
                live = await self._client.get(CLAIM_TEMPLATE, self._namespace, name)
                owner = controller_of(live).get("uid") if live else None
                if live and owner != self._uid:
                    if not self._is_labelled(CLAIM_TEMPLATE, live):
                        raise _NameTaken
                    if owner:
                        raise _NameNotYetFree
                if not (live and owner and satisfies(body_of(live), body_of(template))):
                    await self._client.apply(CLAIM_TEMPLATE, template)
                lacking.remove(name)
        for name in plan.delete_claim_templates:
            # One that is left behind holds no device, and goes with the resource.
            with contextlib.suppress(ApiError):
                live = await self._client.get(CLAIM_TEMPLATE, self._namespace, name)
                if live and controller_of(live).get("uid") == self._uid:
                    await self._client.delete(CLAIM_TEMPLATE, self._namespace, name, live["metadata"]["uid"])
        return lacking

    def _is_new_user(self, obj: KubeObject, templates: set[str]) -> bool:
        """Someone else's template of that name could give a new workload's pods any device."""
        known = (APPLIED[obj["kind"]], obj["metadata"]["name"]) in self._family.members
        return not known and template_name(obj["spec"].get("template", {}).get("spec", {})) in templates

    def _is_labelled(self, kind: Kind, live: KubeObject) -> bool:
        managed = live["metadata"].get("labels", {}).get(MANAGED_BY_LABEL) == MANAGED_BY
        return managed and key_of(kind, live) == self._family.key

    async def _route(self, plan: ServingPlan) -> None:
        wanted = {route["kind"]: stamped(route) for route in plan.routes}
        for kind, live in self._routes.ours.items():
            if route := wanted.get(kind):
                with self._reporting(_title(route)):
                    if kind in self._routes.foreign:
                        raise _NameTaken
                    if not (live and controller_of(live) and satisfies(body_of(live), body_of(route))):
                        await self._client.apply(ROUTES[kind], route)
            elif live:
                name, uid = live["metadata"]["name"], live["metadata"]["uid"]
                with self._reporting(f"to delete {kind} {name}"):
                    await self._client.delete(ROUTES[kind], self._namespace, name, uid)

    async def _store_ledger(self, ledger: KubeObject, *, news: bool) -> None:
        member = self._family.members.get((CONFIG_MAP, ledger["metadata"]["name"]))
        text = ledger["data"][LEDGER_KEY]
        if member is None:
            await self._create(CONFIG_MAP, ledger, news=news)
        elif member.read()["text"] != text or member.owner != self._uid:
            # The version is the one that this decision was made from.
            metadata = {**ledger["metadata"], "resourceVersion": str(member.version)}
            stored = await self._client.replace(CONFIG_MAP, {**ledger, "metadata": metadata})
            self._cache.put(CONFIG_MAP, stored, news=news)
        self._cache.lost_ledgers.pop(self._family.key, None)
        self.decided = text != self._family.ledger

    async def _create(self, kind: Kind, obj: KubeObject, *, news: bool) -> None:
        try:
            self._cache.put(kind, await self._client.create(kind, obj), news=news)
        except ApiError as error:
            if error.status == HTTPStatus.CONFLICT:
                await self._require_absent(kind, obj)
            raise

    async def _apply(self, kind: Kind, obj: KubeObject, *, news: bool) -> None:
        member = self._family.members.get((kind, obj["metadata"]["name"]))
        if member is None:
            # An apply would take over whatever has this name, and the cache holds only what is ours.
            await self._require_absent(kind, obj)
        elif member.owner == self._uid and _in_place(member, obj):
            return
        else:
            obj = {**obj, "metadata": {**obj["metadata"], "uid": member.uid}}
        live = await self._client.apply(kind, obj)
        if entry := self._cache.put(kind, live, news=news):
            entry.accepted = stamp_of(body_of(live))

    async def _require_absent(self, kind: Kind, obj: KubeObject) -> None:
        name = obj["metadata"]["name"]
        live = await self._client.get(kind, self._namespace, name)
        if live is None:
            return
        owner, labelled = controller_of(live), self._is_labelled(kind, live)
        if owner.get("uid") == self._uid and not labelled:
            patch = {"metadata": {"uid": live["metadata"]["uid"], "labels": obj["metadata"]["labels"]}}
            live = await self._client.merge(kind, self._namespace, name, patch)
        elif not labelled or owner.get("kind", KIND) != KIND:
            raise _NameTaken
        self._cache.put(kind, live)
        if owner.get("uid", self._uid) != self._uid:
            raise _NameNotYetFree
        # It is ours, and the cache missed it.
        raise ApiError(HTTPStatus.CONFLICT, f"{kind.name} {name} already exists")

    async def _delete(self, entry: Entry) -> None:
        with self._reporting(f"to delete {entry.kind.name} {entry.name}"):
            try:
                answer = await self._client.delete(entry.kind, self._namespace, entry.name, entry.uid)
            except ApiError as error:
                if not error.stale:
                    raise
                answer = {}
            if entry.kind is POD and answer:
                # A pod holds its device until it is really gone.
                self._cache.put(POD, answer)
            else:
                self._cache.remove(entry)

    @contextlib.contextmanager
    def _reporting(self, what: str) -> Iterator[None]:
        try:
            yield
        except _NameTaken:
            message = f"{what} exists and is not this resource's; delete it, or rename the QuantizedModel"
            self.obstacle = self.obstacle or stalled(Reason.NAME_TAKEN.value, message)
        except _NameNotYetFree:
            message = f"{what} of a deleted resource of this name is not gone yet; check its finalizers"
            verdict = Standing("Reconciling", "Pending", Reason.NAME_TAKEN.value, message)
            self.obstacle = self.obstacle or verdict
        except ApiError as error:
            verdict = stalled(Reason.OBJECT_REFUSED.value, f"the API server refuses {what}: {error}")
            if error.status == HTTPStatus.INTERNAL_SERVER_ERROR and _MISTYPED not in str(error):
                # Such as an admission webhook that is down, which may pass.
                verdict = Standing("Reconciling", "Pending", verdict.reason, verdict.message, troubled=True)
            elif error.status not in (*_REFUSALS, HTTPStatus.INTERNAL_SERVER_ERROR):
                raise
            self.obstacle = self.obstacle or verdict


def _title(obj: KubeObject) -> str:
    return f"{obj['kind']} {obj['metadata']['name']}"


def _in_place(entry: Entry, wanted: KubeObject) -> bool:
    live = entry.read()["body"]
    stamp = live["metadata"].get("annotations", {}).get(APPLIED_ANNOTATION)
    if stamp != wanted["metadata"]["annotations"][APPLIED_ANNOTATION]:
        return False
    # What an admission webhook changed, or someone added to a list, no further apply would undo.
    return entry.accepted == stamp_of(live) or satisfies(live, body_of(wanted))
