"""CUPTI, for torch's profiler. No activity is recorded, so a profile has only the host's events."""

from ..stub import calls

library = calls.Library(
    {
        """cuptiActivityDisable cuptiActivityEnable cuptiActivityEnableCudaEventDeviceTimestamps
        cuptiActivityEnableDriverApi cuptiActivityEnableRuntimeApi cuptiActivityFlushAll
        cuptiActivityPushExternalCorrelationId cuptiActivityRegisterCallbacks
        cuptiActivityRegisterTimestampCallback cuptiActivitySetAttribute cuptiEnableCallback
        cuptiEnableDomain cuptiFinalize cuptiUnsubscribe""": calls.NO_OP,
        "cuptiGetVersion": calls.Constant({0: calls.pack_int32(130000)}),  # CUDA 13.0
        # A handle points at zeros, so it is also an empty string.
        "cuptiGetResultString": calls.Constant({1: calls.NEW_HANDLE}),
        "cuptiGetCallbackName": calls.Constant({2: calls.NEW_HANDLE}),
        "cuptiSubscribe": calls.CREATE_HANDLE,
        "cuptiActivityGetNumDroppedRecords": calls.Constant({2: calls.pack_int64(0)}),
        "cuptiActivityPopExternalCorrelationId": calls.Constant({1: calls.pack_int64(0)}),
    }
)
