! Receives integers as reals, after a valid exchange of array sections.
program mistake
#ifdef F08
  use mpi_f08
#else
  use mpi
#endif
  implicit none
  integer :: rank, error, integers(8) = 1, others(8)
  real :: reals(4)
  call MPI_Init(error)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, error)
  call MPI_Allreduce(integers(::2), others(::2), 4, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, error)
  if (rank == 0) call MPI_Send(integers, 4, MPI_INTEGER, 1, 0, MPI_COMM_WORLD, error) ! @send
  if (rank == 1) call MPI_Recv(reals, 4, MPI_REAL, 0, 0, MPI_COMM_WORLD, MPI_STATUS_IGNORE, error) ! @receive
  call MPI_Finalize(error)
end program
