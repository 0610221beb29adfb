"""The operator handles Kubernetes objects as the plain dicts that their JSON decodes to."""

from typing import Any

KubeObject = dict[str, Any]
