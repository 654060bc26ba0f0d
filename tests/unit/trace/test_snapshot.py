import pickle
from unittest.mock import patch

from memrepro.trace import snapshot


def test_a_long_history_keeps_the_batches_up_to_its_peak():
    recorder = snapshot.SnapshotRecorder()
    with patch.object(snapshot, "MAX_ENTRIES", 15):  # a block has five entries
        for size in [1, 2, 3, 4, 99, 5, 6, 7, 8, 9]:
            recorder.add_host_block("block", size, [("train.py", 1, "main")])
            recorder.remove_host_block("block")
            recorder.end_batch(segments=None)
    [entries] = pickle.loads(recorder.dump_pickle())["device_traces"]
    assert [entry["size"] for entry in entries if entry["action"] == "alloc"] == [3, 4, 99]
