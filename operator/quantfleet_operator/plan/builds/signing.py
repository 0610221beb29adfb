"""Which artifacts this installation signs, and that its key reaches only the Job that does so."""

from quantfleet_api.profiles import stages_of
from quantfleet_api.spec.root import Spec
from quantfleet_operator.plan.builds.job import mounted_objects
from quantfleet_operator.plan.ledger import Build
from quantfleet_operator.settings import Settings


def awaits_signature(build: Build, spec: Spec, settings: Settings) -> bool:
    """Never an import: its gate ran elsewhere, and a signature here would vouch for any digest."""
    return not spec.artifact and settings.signing_secret not in (None, build.signed_with)


def key_exposure(spec: Spec, settings: Settings) -> str | None:
    """What to tell a user whose spec would put the key beside a model's code."""
    if not (secret := settings.signing_secret):
        return None
    environments = {
        "jobs.env": spec.jobs.as_written().get("env", ()),
        "serving.env": spec.serving.as_written().get("env", ()),
        "the chart's jobs.env": settings.job_env,
    }
    places = [place for place, env in environments.items() if secret in map(_secret_of, env)]
    for place, options in (("jobs.volumes", spec.jobs), ("serving.volumes", spec.serving)):
        if any(volume.secret_name == secret for volume in options.volumes):
            places.append(place)
    tokens = spec.serving.server.token_secret_ref
    if tokens and tokens.all_keys and tokens.name == secret:
        places.append("serving.server.tokenSecretRef")
    if ("secret", secret) in mounted_objects(spec, stages_of(spec)[0]):
        places.append("a source")
    if not places:
        return None
    return (
        f"{places[0]} names the Secret {secret}, which holds the signing key and must not reach a pod that "
        "runs a model; use another Secret"
    )


def _secret_of(variable: object) -> object:
    """The schema leaves `valueFrom` open, so it may hold anything."""
    for key in ("valueFrom", "secretKeyRef", "name"):
        variable = variable.get(key) if isinstance(variable, dict) else None
    return variable
