"""The knowledge store: runs, patterns, lessons and hypotheses. docs/store.md describes its format.

    store = KnowledgeStore(locate_store(explicit))                    # store.py, location.py
    kernel = characterize(workload, profiles, findings)               # characterize.py
    recall = store.recall(gpu, triton_version, kernel, fingerprint(workload), calls)
    store.record_run(RunRecord(...))                                  # schema.py

Nothing is imported here, because `teco query` has to start quickly.
"""
