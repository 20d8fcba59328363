from cluster import Namespace
from training import train_resume_and_delete


def test_a_job_trains_on_two_nodes_resumes_on_a_third_and_frees_its_blocks(
    namespace: Namespace,
) -> None:
    train_resume_and_delete(namespace)
