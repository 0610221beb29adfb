"""Every reason that the operator itself gives. Jobs and servers add `Cause`. The names are API."""

from enum import StrEnum


class Reason(StrEnum):
    """Of a condition. An Event announces each change of it."""

    QUEUED = "Queued"
    PREPARING = "Preparing"
    CALIBRATING = "Calibrating"
    QUANTIZING = "Quantizing"
    IMPORTING = "Importing"
    SIGNING = "Signing"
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

    NO_ARTIFACT = "NoArtifact"
    STARTING = "Starting"
    ROLLING_OUT = "RollingOut"
    SCALING_DOWN = "ScalingDown"
    SERVING = "Serving"
    SCALED_TO_ZERO = "ScaledToZero"
    STARTING_PREVIEW = "StartingPreview"
    AWAITING_APPROVAL = "AwaitingApproval"
    UNDOING = "Undoing"
    UNDONE = "Undone"
    ROUTE_NOT_READY = "RouteNotReady"

    # A serving pod cannot start.
    NO_ELIGIBLE_NODE = "NoEligibleNode"
    CLAIMS_UNAVAILABLE = "ClaimsUnavailable"
    UNSCHEDULABLE = "Unschedulable"
    IMAGE_UNAVAILABLE = "ImageUnavailable"
    CONTAINER_NOT_STARTED = "ContainerNotStarted"
    PODS_REFUSED = "PodsRefused"
    SECCOMP_NOT_ALLOWED = "SeccompNotAllowed"
    POD_SECURITY_REFUSED = "PodSecurityRefused"
    DOWNTIME_NOT_ALLOWED = "DowntimeNotAllowed"

    # A revision does badly.
    CRASH_LOOP = "CrashLoop"
    OUT_OF_MEMORY = "OutOfMemory"
    DEADLINE_EXCEEDED = "DeadlineExceeded"
    ERROR_RATE_INCREASED = "ErrorRateIncreased"
    LATENCY_INCREASED = "LatencyIncreased"
    ANSWERS_SHIFTED = "AnswersShifted"

    NAME_TAKEN = "NameTaken"
    OBJECT_REFUSED = "ObjectRefused"

    REPLICAS_READY = "ReplicasReady"
    NO_READY_REPLICAS = "NoReadyReplicas"


class Event(StrEnum):
    """The reasons that only an Event has."""

    GATE_PASSED = "GatePassed"
    NOT_SCORED = "NotScored"
    BUILD_WARNING = "BuildWarning"
    ROLLOUT_STARTED = "RolloutStarted"
    ROLLOUT_WIDENED = "RolloutWidened"
    ROLLOUT_COMPLETED = "RolloutCompleted"
    ROLLOUT_CANCELLED = "RolloutCancelled"
    ROLLED_BACK = "RolledBack"
    METRICS_UNREACHABLE = "MetricsUnreachable"
    STEP_TOO_SMALL = "StepTooSmall"
    UNDO_STARTED = "UndoStarted"
    UNDO_REFUSED = "UndoRefused"
    UNDO_ENDED = "UndoEnded"
    POD_RESTARTED = "PodRestarted"
    ANSWERS_DIFFER = "AnswersDiffer"
    ANSWERS_NOT_COMPARED = "AnswersNotCompared"
    CALLERS_UNAUTHENTICATED = "CallersUnauthenticated"
