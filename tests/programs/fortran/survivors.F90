! Fault tolerance, in a job of three ranks whose last one stops.
#include "binding.h"

program survivors
  use checks
  implicit none
  HANDLE(MPI_Comm) :: rest, again
  HANDLE(MPI_Group) :: failed
  HANDLE(MPI_Request) :: request
  integer :: count, class
  integer, volatile :: flag
  logical :: is_revoked

  call MPI_Init(e)
  call MPI_Comm_rank(MPI_COMM_WORLD, rank, e)
  call MPI_Comm_set_errhandler(MPI_COMM_WORLD, MPI_ERRORS_RETURN, e)
  if (rank == 2) stop
  flag = 5 + rank
  call MPIX_Comm_agree(MPI_COMM_WORLD, flag, count)
  call MPI_Error_class(count, class, e)
  CHECK(class == MPIX_ERR_PROC_FAILED .and. flag == 4)
  call MPIX_Comm_get_failed(MPI_COMM_WORLD, failed, e)
  call MPI_Group_size(failed, count, e)
  CHECK(count == 1)
  call MPIX_Comm_ack_failed(MPI_COMM_WORLD, 3, count, e)
  CHECK(count == 1)
  call MPIX_Comm_failure_ack(MPI_COMM_WORLD, e)
  call MPIX_Comm_failure_get_acked(MPI_COMM_WORLD, failed, e)
  call MPI_Group_size(failed, count, e)
  CHECK(count == 1)
  flag = 3 + 3 * rank
  call MPIX_Comm_iagree(MPI_COMM_WORLD, flag, request, e)
  call MPI_Wait(request, MPI_STATUS_IGNORE, e)
  CHECK(e == MPI_SUCCESS .and. flag == 2)

  call MPIX_Comm_shrink(MPI_COMM_WORLD, rest, e)
  if (rank == 0) call MPIX_Comm_revoke(rest, e)
  call MPI_Barrier(rest, count)
  call MPI_Error_class(count, class, e)
  call MPIX_Comm_is_revoked(rest, is_revoked, e)
  CHECK(class == MPIX_ERR_REVOKED .and. is_revoked)
  call MPIX_Comm_ishrink(rest, again, request, e)
  call MPI_Wait(request, MPI_STATUS_IGNORE, e)
  call MPI_Comm_size(again, count, e)
  CHECK(count == 2)
  call MPI_Finalize(e)
  print '(a)', 'finished'
end program
