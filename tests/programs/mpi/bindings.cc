// The C++ bindings that MPI 3 removed: predefined objects, virtual calls, and an operation. Prints the sum of 1 to n.
#include <mpi.h>

#include <cstdio>

static void add(const void *input, void *inout, int count, const MPI::Datatype &datatype) {
    for (int i = 0; i < count && datatype.Get_size() == sizeof(int); i++) ((int *)inout)[i] += ((const int *)input)[i];
}

static int sum(const MPI::Comm &comm, const MPI::Op &op) {
    int value = comm.Get_rank() + 1;
    comm.Allreduce(MPI::IN_PLACE, &value, 1, MPI::INT, op);
    return value;
}

int main(int argc, char **argv) {
    MPI::Init(argc, argv);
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
