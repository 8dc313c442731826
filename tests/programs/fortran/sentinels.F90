! Uses the sentinels, and the names that are not the standard's procedures, whose symbols a compiler's options change.
#include "binding.h"

program sentinels
  use checks
  implicit none
  HANDLE(MPI_Comm) :: graph
  HANDLE(MPI_Datatype) :: absolute
  HANDLE(MPI_Request) :: requests(1)
  integer, volatile :: value
  integer :: in, out
  integer(MPI_ADDRESS_KIND) :: address(1)
  logical :: is_weighted
  call start()
  value = 1
  call MPI_Allreduce(MPI_IN_PLACE, value, 1, MPI_INTEGER, MPI_SUM, MPI_COMM_WORLD, e)
  CHECK(value == ranks .and. MPI_Wtime() >= 0)

  call MPI_Get_address(value, address(1), e)
  call MPI_Type_create_hindexed(1, [1], address, MPI_INTEGER, absolute, e)
  call MPI_Type_commit(absolute, e)
  call MPI_Isend(rank, 1, MPI_INTEGER, right, 7, MPI_COMM_WORLD, requests(1), e)
  call MPI_Recv(MPI_BOTTOM, 1, absolute, left, 7, MPI_COMM_WORLD, MPI_STATUS_IGNORE, e)
  call MPI_Waitall(1, requests, MPI_STATUSES_IGNORE, e)
  CHECK(value == left .and. requests(1) == MPI_REQUEST_NULL)
  CHECK(FIELD(MPI_STATUS_IGNORE, MPI_TAG) == 0 .and. FIELD_AT(MPI_STATUSES_IGNORE, 1, MPI_TAG) == 0)

  call MPI_Dist_graph_create_adjacent(MPI_COMM_WORLD, 1, [left], MPI_UNWEIGHTED, 1, [right], MPI_UNWEIGHTED, &
                                      MPI_INFO_NULL, .false., graph, e)
  call MPI_Dist_graph_neighbors_count(graph, in, out, is_weighted, e)
  CHECK(.not. is_weighted)
#if BINDING != 77
  call MPI_Sizeof(address, in, e)
  CHECK(in == 8)
#endif
  call finish()
end program
