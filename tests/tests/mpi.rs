//! The self-checking programs of `tests/programs/mpi/`, on each ABI and transport.

use hawser_tests::{Abi, Job, Scratch, compile_with, mpirun};

const RANKS: [u32; 5] = [1, 2, 3, 4, 7];

fn program(name: &str, abi: Abi) -> std::path::PathBuf {
    compile_with(&format!("mpi/{name}"), abi, &["-Wno-deprecated-declarations", "-ldl"])
}

fn passes_on(abis: &[Abi], name: &str, rank_counts: &[u32], finish: impl Fn(Job) -> Job) {
    for &abi in abis.iter().filter(|abi| abi.is_available()) {
        let program = program(name, abi);
        // The third ABI differs from the others in nothing that depends on the number of ranks.
        let rank_counts = if abi == Abi::Mpich && rank_counts == RANKS { &[3] } else { rank_counts };
        for (&ranks, transports) in rank_counts.iter().flat_map(|ranks| [(ranks, "shm"), (ranks, "tcp")]) {
            let outcome = finish(mpirun(ranks).env("HAWSER_TRANSPORTS", transports).arg(&program)).run();
            assert_eq!(outcome.healthy(), "passed\n", "{}", outcome.transcript);
        }
    }
}

const EVERY_ABI: &[Abi] = &[Abi::Standard, Abi::OpenMpi, Abi::Mpich];

fn passes(name: &str) {
    passes_on(EVERY_ABI, name, &RANKS, |job| job);
}

#[test]
fn every_send_mode_delivers_in_order() {
    passes("p2p");
}

#[test]
fn a_rank_sends_to_itself_in_order() {
    passes("oneself");
}

#[test]
fn requests_complete_once_however_they_are_awaited() {
    passes("requests");
}

#[test]
fn datatypes_select_what_their_constructors_say() {
    passes("datatypes");
}

#[test]
fn extents_are_those_of_the_programs_own_mpi() {
    passes_on(EVERY_ABI, "extents", &[2], |job| job);
}

#[test]
fn collectives_move_exactly_their_data() {
    passes("collectives");
}

#[test]
fn reductions_combine_in_rank_order() {
    passes("reductions");
}

#[test]
fn repeated_calls_give_the_results_and_errors_of_first_ones() {
    passes("repeated");
}

#[test]
fn communicators_have_the_members_and_shape_asked_for() {
    passes("communicators");
}

#[test]
fn attributes_and_info_last_from_start_up_to_shutdown() {
    passes("environment");
}

#[test]
fn errors_reach_their_handlers_and_the_job_goes_on() {
    passes("errors");
}

#[test]
fn memory_from_mpi_serves_as_any_other() {
    passes_on(&[Abi::Standard], "alloc_mem", &[1, 2, 3], |job| job);
    passes_on(&[Abi::Standard], "alloc_mem", &[2], |job| job.env("HAWSER_SINGLE_COPY", "0"));
}

#[test]
fn threads_communicate_at_once() {
    passes("threads");
}

#[test]
fn windows_hold_what_each_epoch_left_in_them() {
    passes_on(&[Abi::Standard], "one_sided", &[1, 2, 5], |job| job);
    passes_on(&[Abi::OpenMpi, Abi::Mpich], "one_sided", &[3], |job| job);
}

#[test]
fn accesses_finish_while_their_target_is_outside_mpi() {
    passes_on(&[Abi::Standard], "absent_target", &[2], |job| job);
}

#[test]
fn window_locks_neither_deadlock_nor_starve() {
    passes_on(&[Abi::Standard], "window_locks", &[4], |job| job);
}

#[test]
fn reductions_round_as_their_caller_does_on_any_thread() {
    passes_on(&[Abi::Standard], "rounding", &[2], |job| job);
}

#[test]
fn partitions_arrive_as_they_become_ready() {
    passes_on(&[Abi::Standard], "partitions", &[2], |job| job);
}

#[test]
fn communicators_buffers_and_exchanges_last_as_long_as_their_uses() {
    passes_on(&[Abi::Standard], "lifetimes", &[1, 3], |job| job);
}

#[test]
fn counts_that_disagree_in_a_collective_are_errors() {
    passes_on(&[Abi::Standard], "mismatch", &[2, 4, 5], |job| job);
}

#[test]
fn the_initial_error_handler_serves_before_during_and_after_mpi() {
    let returning = |job: Job| job.env("HAWSER_INITIAL_ERRHANDLER", "MPI_ERRORS_RETURN");
    passes_on(&[Abi::Standard, Abi::Mpich], "initial_handler", &[2], returning);
}

#[test]
fn ranks_share_a_file() {
    let scratch = Scratch::default();
    passes_on(EVERY_ABI, "files", &[1, 3], |job| job.arg(scratch.path()));
}

#[test]
fn views_pointers_and_representations_place_each_byte() {
    let scratch = Scratch::default();
    passes_on(&[Abi::Standard], "file_views", &[1, 4], |job| job.arg(scratch.path()));
    passes_on(&[Abi::OpenMpi, Abi::Mpich], "file_views", &[2], |job| job.arg(scratch.path()));
}

#[test]
fn writers_lose_nothing_and_readers_see_what_was_synced() {
    let scratch = Scratch::default();
    passes_on(&[Abi::Standard], "file_consistency", &[2, 4], |job| job.arg(scratch.path()));
}

#[test]
fn file_access_takes_few_system_calls_and_only_a_sync_waits_for_the_device() {
    let scratch = Scratch::default();
    passes_on(&[Abi::Standard], "file_calls", &[1, 3], |job| job.arg(scratch.path()));
}

#[test]
fn striping_hints_reach_a_mock_of_lustre_and_aggregators_keep_to_its_stripes() {
    let scratch = Scratch::default();
    passes_on(&[Abi::Standard], "file_stripes", &[3], |job| job.arg(scratch.path()));
}

#[test]
fn a_failed_collective_write_fails_on_every_rank() {
    let scratch = Scratch::default();
    passes_on(&[Abi::Standard], "file_errors", &[1, 3], |job| job.arg(scratch.path()));
}

#[test]
fn files_are_the_same_as_the_peers_write() {
    let scratch = Scratch::default();
    let (ours, passed) =
        (scratch.path().join("ours"), |job: Job| assert_eq!(job.run().succeeded(), "passed\n"));
    let hawser = |ranks| mpirun(ranks).arg(program("file_exchange", Abi::Standard));
    passed(hawser(3).arg("write").arg(&ours));
    // Each peer runs as a job of one rank, which needs no launcher and no network.
    for abi in [Abi::OpenMpi, Abi::Mpich].into_iter().filter(|abi| abi.is_available()) {
        let theirs = scratch.path().join(format!("{abi:?}"));
        let peer = || {
            Job::new(program("file_exchange", abi))
                .env("OMPI_MCA_ess_singleton_isolated", "1")
                .env("OMPI_MCA_pml", "ob1")
                .env("OMPI_MCA_btl", "self")
                .env("UCX_TLS", "self")
        };
        passed(peer().arg("read").arg(&ours));
        passed(peer().arg("write").arg(&theirs));
        passed(hawser(4).arg("read").arg(&theirs));
        assert!(
            std::fs::read(&ours).unwrap() == std::fs::read(&theirs).unwrap(),
            "{abi:?} wrote other bytes"
        );
    }
}

#[test]
fn the_standard_abi_takes_large_counts() {
    passes_on(&[Abi::Standard], "standard_abi", &[1, 3], |job| job);
}

#[test]
fn open_mpi_binaries_keep_the_removed_procedures() {
    passes_on(&[Abi::OpenMpi], "openmpi_abi", &[2], |job| job);
}

#[test]
fn garbage_and_stale_handles_are_errors_and_not_crashes() {
    passes_on(EVERY_ABI, "misuse", &[2], |job| job);
}

#[test]
fn a_fatal_error_names_the_procedure_and_the_value() {
    for abi in Abi::available() {
        let in_status = match abi {
            Abi::Standard => 19,
            Abi::OpenMpi => 18,
            Abi::Mpich => 17,
        };
        let other = if abi == Abi::Mpich { 15 } else { 16 };
        let mistakes: [(&str, i32, &[&str]); 6] = [
            ("count", 2, &["rank 0", "MPI_Send: count is -3", "(MPI_ERR_COUNT)"]),
            ("handle", 5, &["MPI_Barrier: comm is 0xbad0", "(MPI_ERR_COMM)"]),
            ("element", 2, &["MPI_Allgatherv: recvcounts[0]", "-2"]),
            ("waitall", in_status, &["MPI_Waitall", "12 bytes", "tag 6", "MPI_ERR_TRUNCATE"]),
            ("early", other, &["MPI_Barrier", "MPI_Init"]),
            ("late", other, &["MPI_Comm_rank", "MPI_Finalize"]),
        ];
        for (mistake, status, words) in mistakes {
            mpirun(1).arg(program("misuse", abi)).arg(mistake).run().failed(status, words);
        }
    }
}

#[test]
fn intercommunicators_carry_messages_and_collectives_between_two_groups() {
    passes_on(EVERY_ABI, "intercomm", &[2, 7], |job| job);
}

#[test]
fn neighbours_in_a_topology_exchange_blocks() {
    passes_on(&[Abi::Standard, Abi::Mpich], "neighbours", &[1, 2, 5], |job| job);
}

#[test]
fn persistent_partitioned_and_generalized_requests_complete() {
    passes_on(&[Abi::Standard], "lasting_requests", &[1, 3], |job| job);
}

#[test]
fn sessions_work_alone_and_around_the_world_model() {
    passes_on(&[Abi::Standard, Abi::Mpich], "sessions", &[1, 3], |job| job);
    for how in ["world", "kept", "gone"] {
        passes_on(&[Abi::Standard], "sessions", &[3], |job| job.arg(how));
    }
}

#[test]
fn jobs_spawn_and_meet_each_other() {
    let home = Scratch::default();
    passes_on(EVERY_ABI, "spawn", &[2], |job| job.env("XDG_CACHE_HOME", home.path()));
    let alone = Job::new(program("spawn", Abi::Standard)).env("XDG_CACHE_HOME", home.path());
    assert_eq!(alone.run().healthy(), "passed\n");
}

#[test]
fn a_spawned_job_that_fails_ends_its_parent_unless_they_have_disconnected() {
    let parent = |how| mpirun(2).arg(program("spawn", Abi::Standard)).arg(how).run();
    for how in ["waiting", "finalized"] {
        let outcome = parent(how);
        assert!(
            outcome.status == 42 && outcome.stderr.contains("a job that it spawned"),
            "{}",
            outcome.transcript
        );
    }
    assert_eq!(parent("disconnected").succeeded(), "passed\n");
}

#[test]
fn tools_read_and_write_settings_and_counters() {
    passes_on(EVERY_ABI, "tools", &[2], |job| job);
}
