//! How a job ends when one of its ranks goes wrong.

use hawser_mpi::{ANY_SOURCE, Agreed, Comm, ErrorClass, Result, Window, op};
use hawser_tests::{Outcome, mpirun};

use crate::{example, launch, launch_with};

/// The other ranks wait for a message that never comes.
fn with_rank_one(mishap: impl FnOnce(&Comm) -> Result<()>) -> Outcome {
    launch("shm", |world| {
        let _dropped_by_one_rank = Window::new(world, &[0])?;
        if world.rank() == 1 { mishap(world) } else { world.receive(&mut [0], 1, 0).map(drop) }
    })
}

#[test]
fn a_panic_ends_the_job_with_the_programs_own_message() {
    let outcome = with_rank_one(|_| panic!("out of cheese"));
    outcome.failed(101, &["rank 1"]);
    assert!(outcome.stderr.contains("out of cheese") && !outcome.stderr.contains("internal error"));
}

#[test]
fn an_error_ends_the_job_without_waiting_for_the_others() {
    let outcome = with_rank_one(|world| world.send(&[0], 0, -5));
    outcome.failed(101, &["rank 1"]);
    assert!(outcome.stderr.contains("invalid tag -5"), "{}", outcome.transcript);
}

#[test]
fn abort_gives_its_status_and_its_cause() {
    with_rank_one(|_| hawser_mpi::abort(7, "the mesh is torn")).failed(7, &["rank 1", "the mesh is torn"]);
}

#[test]
fn a_crash_is_not_blamed_on_the_last_call() {
    with_rank_one(|_| std::process::abort()).failed(134, &["rank 1", "outside MPI"]);
}

#[test]
fn a_panic_in_a_reduction_cannot_be_caught() {
    let outcome = launch("shm", |world| {
        crate::unwinds(|| world.all_reduce_one(1, op::commutative(|_, _| crate::unwind())));
        Ok(())
    });
    outcome.failed(1, &["a panic inside an MPI call"]);
}

#[test]
fn a_deadlock_names_the_calls() {
    mpirun(2).arg(example("stuck")).run().failed(1, &["deadlock", "MPI_Recv", "MPI_Barrier"]);
}

#[test]
fn with_fault_tolerance_the_others_shrink_and_go_on() {
    let outcome = launch_with(&["--with-ft", "ulfm"], "shm", |world| {
        if world.rank() == 0 {
            std::process::exit(1);
        }
        let class = |outcome: Result<()>| outcome.map_err(|error| error.class());
        assert_eq!(class(world.receive(&mut [0], ANY_SOURCE, 0).map(drop)), Err(ErrorClass::ProcFailed));
        assert_eq!(world.agree(world.rank() as i32 | 4)?, Agreed { flag: 4, has_new_failure: true });
        assert_eq!((world.failed_ranks()?, world.acknowledge_failed(usize::MAX)?), (vec![0], 1));
        assert_eq!(world.agree(1)?, Agreed { flag: 1, has_new_failure: false });
        if world.rank() == 1 {
            world.revoke()?;
        }
        assert_eq!(class(world.receive(&mut [0], 1, 0).map(drop)), Err(ErrorClass::Revoked));
        assert!(world.is_revoked()?);
        assert_eq!(world.shrink()?.all_reduce_one(1, op::Sum)?, 2);
        Ok(())
    });
    outcome.failed(0, &["rank 0", "the job goes on"]);
    assert_eq!(outcome.stdout.matches("finished").count(), 2, "{}", outcome.transcript);
}
