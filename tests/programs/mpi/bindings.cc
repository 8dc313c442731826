// The C++ bindings that MPI 3 removed: predefined objects, virtual calls, callbacks and exceptions.
// Prints the sum of 1 to n.
#include <mpi.h>

#include <cstdio>
#include <cstdlib>

#define CHECK(condition) ((condition) ? (void)0 : (std::fprintf(stderr, "failed at line %d\n", __LINE__), std::exit(1)))

static void add(const void *input, void *inout, int count, const MPI::Datatype &datatype) {
    for (int i = 0; i < count && datatype.Get_size() == sizeof(int); i++) ((int *)inout)[i] += ((const int *)input)[i];
}

static int sum(const MPI::Comm &comm, const MPI::Op &op) {
    int value = comm.Get_rank() + 1;
    comm.Allreduce(MPI::IN_PLACE, &value, 1, MPI::INT, op);
    return value;
}

static int calls;

static int copy_if_cartesian(const MPI::Comm &comm, int, void *state, void *value, void *copy, bool &keep) {
    keep = state == &calls && dynamic_cast<const MPI::Cartcomm *>(&comm);
    *(void **)copy = value;
    return MPI::SUCCESS;
}

static int count_deletion(MPI::Comm &, int, void *, void *) { return calls++, MPI::SUCCESS; }
static void count_error(MPI::Comm &comm, int *code, ...) { calls += comm.Get_size() == 1 && *code == MPI::ERR_RANK; }
static int query(void *, MPI::Status &status) { return status.Set_elements(MPI::INT, 5), MPI::SUCCESS; }
static int release(void *state) { return ++*(int *)state, MPI::SUCCESS; }
static int cancel(void *, bool) { return MPI::SUCCESS; }

static void objects_and_callbacks() {
    int size = MPI::COMM_WORLD.Get_size(), from, to, got = -1;
    bool periodic = true;
    void *value = 0;
    MPI::Status status;
    MPI::Cartcomm ring = MPI::COMM_WORLD.Create_cart(1, &size, &periodic, false);
    int key = MPI::Comm::Create_keyval(copy_if_cartesian, count_deletion, &calls);
    ring.Set_attr(key, &size);
    MPI::Comm &base = ring, &clone = base.Clone();
    CHECK(clone.Get_attr(key, &value) && value == &size);
    dynamic_cast<MPI::Cartcomm &>(clone).Shift(0, 1, from, to);
    MPI::Request request = clone.Isend(&to, 1, MPI::INT, to, 4);
    clone.Recv(&got, 1, MPI::INT, MPI::ANY_SOURCE, MPI::ANY_TAG, status);
    request.Wait();
    CHECK(got == ring.Get_rank() && status.Get_source() == from && status.Get_count(MPI::BYTE) == 4);
    clone.Free();
    delete &clone;
    CHECK(calls == 1);

    MPI::Grequest own = MPI::Grequest().Start(query, release, cancel, &calls);
    own.Complete();
    own.Wait(status);
    CHECK(calls == 2 && status.Get_count(MPI::INT) == 5);

    MPI::COMM_SELF.Set_errhandler(MPI::Comm::Create_errhandler(count_error));
    MPI::COMM_SELF.Call_errhandler(MPI::ERR_RANK);
    MPI::COMM_SELF.Iprobe(5, 0);
    CHECK(calls == 4);
    MPI::COMM_SELF.Set_errhandler(MPI::ERRORS_THROW_EXCEPTIONS);
#ifdef MPICH
    try {
        static_cast<MPI::Comm &>(MPI::COMM_SELF).Send(&got, 1, MPI::INT, 5, 0);
    } catch (MPI::Exception &exception) {
        calls += exception.Get_error_class() == MPI::ERR_RANK;
    }
    CHECK(calls == 5);
#endif
}

int main() {
    MPI::Init();
    objects_and_callbacks();
    MPI::Intracomm copy = MPI::COMM_WORLD.Dup();
    MPI::Datatype pair = MPI::DOUBLE.Create_contiguous(2);
    MPI::Op own;
    own.Init(add, true);
    int total = sum(copy, own), agrees = total == sum(MPI::COMM_WORLD, MPI::SUM);
    pair.Free();
    if (copy.Get_rank() == 0) std::printf("%d\n", total);
    copy.Free();
    agrees = agrees && pair == MPI::DATATYPE_NULL && copy == MPI::COMM_NULL;
    MPI::Finalize();
    return !agrees;
}
