"""The reasons that the operator itself gives in status. Jobs add `Cause`, and rollouts their own."""

from enum import Enum


class Reason(str, Enum):
    QUEUED = "Queued"
    PREPARING = "Preparing"
    CALIBRATING = "Calibrating"
    QUANTIZING = "Quantizing"
    IMPORTING = "Importing"
    SUSPENDED = "Suspended"

    # A Job's pod cannot start. The build goes on by itself once it can.
    JOB_UNSCHEDULABLE = "JobUnschedulable"
    JOB_IMAGE_UNAVAILABLE = "JobImageUnavailable"
    JOB_VOLUME_UNAVAILABLE = "JobVolumeUnavailable"
    JOB_CONFIG_INVALID = "JobConfigInvalid"
    JOB_POD_REFUSED = "JobPodRefused"

    # A Job ended without saying why.
    JOB_OUT_OF_MEMORY = "JobOutOfMemory"
    JOB_DEADLINE_EXCEEDED = "JobDeadlineExceeded"
    JOB_INTERRUPTED = "JobInterrupted"
    JOB_CRASHED = "JobCrashed"

    NAME_TAKEN = "NameTaken"
    OBJECT_REFUSED = "ObjectRefused"

    REPLICAS_READY = "ReplicasReady"
    NO_READY_REPLICAS = "NoReadyReplicas"
