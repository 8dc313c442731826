! The arguments and callbacks of windows, generalized requests, graphs, files, spawned jobs and sessions.
#include "binding.h"

module callbacks
  use checks
  use, intrinsic :: iso_c_binding
  implicit none
  integer :: heard = 0
  integer(MPI_ADDRESS_KIND) :: freed = 0
contains
  subroutine hear(win, code)
    HANDLE(MPI_Win) :: win
    integer :: code
    CHECK(win /= MPI_WIN_NULL)
    heard = code
  end subroutine

  subroutine query(extra_state, status, ierror)
    integer(MPI_ADDRESS_KIND) :: extra_state
    STATUS(status)
    integer :: ierror
    FIELD(status, MPI_TAG) = int(extra_state)
    call MPI_Status_set_cancelled(status, .true., ierror)
  end subroutine

  subroutine release(extra_state, ierror)
    integer(MPI_ADDRESS_KIND) :: extra_state
    integer :: ierror
    freed = extra_state
    extra_state = 0
    ierror = MPI_SUCCESS
  end subroutine

  subroutine cancel(extra_state, is_complete, ierror)
    integer(MPI_ADDRESS_KIND) :: extra_state
    logical :: is_complete
    integer :: ierror
    heard = merge(-1, int(extra_state), is_complete)
    ierror = MPI_SUCCESS
  end subroutine

#if BINDING == 2008
  subroutine add_on_writing(from_address, datatype, count, to_address, position, extra_state, ierror)
    type(c_ptr), value :: from_address, to_address
    integer, pointer :: from(:), to(:)
#else
  subroutine add_on_writing(from, datatype, count, to, position, extra_state, ierror)
    integer :: from(*), to(*)
#endif
    HANDLE(MPI_Datatype) :: datatype
    integer :: count, ierror
    integer(MPI_OFFSET_KIND) :: position
    integer(MPI_ADDRESS_KIND) :: extra_state
#if BINDING == 2008
    call c_f_pointer(from_address, from, [position + count])
    call c_f_pointer(to_address, to, [count])
#endif
    CHECK(datatype == MPI_INTEGER)
    to(1:count) = from(position + 1:position + count) + int(extra_state)
    ierror = MPI_SUCCESS
  end subroutine

  subroutine extent_in_file(datatype, extent, extra_state, ierror)
    HANDLE(MPI_Datatype) :: datatype
    integer(MPI_ADDRESS_KIND) :: extent, extra_state
    integer :: ierror
    extent = merge(4, 1, datatype == MPI_INTEGER)
    ierror = MPI_SUCCESS
  end subroutine
end module

program objects
  use callbacks
  implicit none
  HANDLE(MPI_Comm) :: parent
  call start()
  call MPI_Comm_get_parent(parent, e)
  if (parent /= MPI_COMM_NULL) then
    call report_arguments()
    call MPI_Finalize(e)
  else
    call windows()
    call generalized_requests()
    call graphs()
    call representations()
    call spawning()
    call sessions()
    call what_the_library_knows_of_fortran()
    call finish()
  end if
contains
  subroutine windows()
    HANDLE(MPI_Win) :: win
    HANDLE(MPI_Errhandler) :: handler
    integer, volatile :: memory(3), sent(6)
    integer(MPI_ADDRESS_KIND) :: value, address
    logical :: found
    memory = 0
    sent = rank + [1, 2, 3, 4, 5, 6]
    call MPI_Win_create(memory, 12_MPI_ADDRESS_KIND, 4, MPI_INFO_NULL, MPI_COMM_WORLD, win, e)
    call MPI_Get_address(memory, address, e)
    call MPI_Win_get_attr(win, MPI_WIN_BASE, value, found, e)
    CHECK(found .and. value == address)
    call MPI_Win_get_attr(win, MPI_WIN_SIZE, value, found, e)
    CHECK(value == 12)
    call MPI_Win_get_attr(win, MPI_WIN_DISP_UNIT, value, found, e)
    CHECK(value == 4)
    call MPI_Win_fence(0, win, e)
    if (MPI_SUBARRAYS_SUPPORTED) then
      call MPI_Accumulate(sent(::2), 3, MPI_INTEGER, right, 0_MPI_ADDRESS_KIND, 3, MPI_INTEGER, MPI_SUM, win, e)
    else
      sent(1:3) = sent(::2)
      call MPI_Accumulate(sent, 3, MPI_INTEGER, right, 0_MPI_ADDRESS_KIND, 3, MPI_INTEGER, MPI_SUM, win, e)
    end if
    call MPI_Win_fence(0, win, e)
    CHECK(all(memory == left + [1, 3, 5]))
    call MPI_Win_create_errhandler(hear, handler, e)
    call MPI_Win_set_errhandler(win, handler, e)
    call MPI_Win_call_errhandler(win, MPI_ERR_DISP, e)
    CHECK(heard == MPI_ERR_DISP)
    call MPI_Win_free(win, e)
  end subroutine

  subroutine generalized_requests()
    HANDLE(MPI_Request) :: request
    STATUS(status)
    logical :: is_cancelled
    integer(MPI_ADDRESS_KIND), volatile :: state
    state = 41
    call MPI_Grequest_start(query, release, cancel, state, request, e)
    call MPI_Cancel(request, e)
    call MPI_Grequest_complete(request, e)
    call MPI_Wait(request, status, e)
    call MPI_Test_cancelled(status, is_cancelled, e)
    CHECK(state == 0 .and. heard == 41 .and. freed == 41 .and. FIELD(status, MPI_TAG) == 41 .and. is_cancelled)
  end subroutine

  subroutine graphs()
    HANDLE(MPI_Comm) :: ring
    integer :: in, out, got
    integer(MPI_ADDRESS_KIND) :: zero(1)
    logical :: is_weighted
    call MPI_Dist_graph_create_adjacent(MPI_COMM_WORLD, 1, [left], MPI_UNWEIGHTED, 1, [right], MPI_UNWEIGHTED, &
                                        MPI_INFO_NULL, .false., ring, e)
    call MPI_Dist_graph_neighbors_count(ring, in, out, is_weighted, e)
    CHECK(in == 1 .and. out == 1 .and. .not. is_weighted)
    zero = 0
    call MPI_Neighbor_alltoallw(rank, [1], zero, [MPI_INTEGER], got, [1], zero, [MPI_INTEGER], ring, e)
    CHECK(got == left)
    call MPI_Comm_free(ring, e)
  end subroutine

  subroutine representations()
    HANDLE(MPI_File) :: file
    integer :: got(2)
    call MPI_Register_datarep('shifted ', MPI_CONVERSION_FN_NULL, add_on_writing, extent_in_file, &
                              100_MPI_ADDRESS_KIND, e)
    call MPI_File_open(MPI_COMM_WORLD, 'numbers  ', MPI_MODE_CREATE + MPI_MODE_RDWR, MPI_INFO_NULL, file, e)
    call MPI_File_set_view(file, 8_MPI_OFFSET_KIND * rank, MPI_INTEGER, MPI_INTEGER, 'shifted', MPI_INFO_NULL, e)
    CHECK(e == MPI_SUCCESS)
    call MPI_File_write(file, [rank, 7], 2, MPI_INTEGER, MPI_STATUS_IGNORE, e)
    call MPI_File_read_at(file, 0_MPI_OFFSET_KIND, got, 2, MPI_INTEGER, MPI_STATUS_IGNORE, e)
    CHECK(e == MPI_SUCCESS .and. all(got == [100 + rank, 107]))
    call MPI_File_close(file, e)
  end subroutine

  subroutine report_arguments()
    character(16) :: line, word
    integer :: at
    line = ''
    do at = 1, command_argument_count()
      call get_command_argument(at, word)
      line = trim(line) // '<' // trim(word) // '>'
    end do
    call MPI_Send(line, 16, MPI_CHARACTER, 0, 0, parent, e)
    call MPI_Comm_disconnect(parent, e)
  end subroutine

  subroutine expect(children, lines)
    HANDLE(MPI_Comm) :: children
    character(16) :: lines(:), line
    integer :: child
    do child = 1, merge(size(lines), 0, rank == 0)
      call MPI_Recv(line, 16, MPI_CHARACTER, child - 1, 0, children, MPI_STATUS_IGNORE, e)
      CHECK(line == lines(child))
    end do
    call MPI_Comm_disconnect(children, e)
  end subroutine

  subroutine spawning()
    HANDLE(MPI_Comm) :: children
    character(500) :: commands(2)
    character(5) :: words(2, 3)
    integer :: codes(2)
    call get_command_argument(0, commands(1))
    commands(2) = commands(1)
    words(1, :) = [' a b ', 'c    ', '     ']
    words(2, :) = ['12345', '     ', 'never']
    call MPI_Comm_spawn(commands(1), MPI_ARGV_NULL, 1, MPI_INFO_NULL, 0, MPI_COMM_WORLD, children, &
                        MPI_ERRCODES_IGNORE, e)
    call expect(children, [character(16) :: ''])
    codes = -1
    call MPI_Comm_spawn_multiple(2, commands, words, [1, 1], [MPI_INFO_NULL, MPI_INFO_NULL], 0, MPI_COMM_WORLD, &
                                 children, codes, e)
    CHECK(all(codes == MPI_SUCCESS))
    call expect(children, [character(16) :: '<a b><c>', '<12345>'])
  end subroutine

  subroutine sessions()
#ifdef MPI_4
    HANDLE(MPI_Session) :: session
    character(MPI_MAX_PSET_NAME_LEN) :: name
    integer :: length
    call MPI_Session_init(MPI_INFO_NULL, MPI_ERRORS_ARE_FATAL, session, e)
    length = 0
    call MPI_Session_get_nth_pset(session, MPI_INFO_NULL, 0, length, name, e)
    call MPI_Session_get_nth_pset(session, MPI_INFO_NULL, 0, length, name, e)
    CHECK(name == 'mpi://WORLD' .and. length == 11)
    call MPI_Session_finalize(session, e)
    CHECK(session == MPI_SESSION_NULL)
#endif
  end subroutine

  subroutine what_the_library_knows_of_fortran()
#if defined(MPI_4) && BINDING == 2008
    type(MPI_Info) :: info
    type(MPI_Status) :: status, again
    integer :: ints(MPI_STATUS_SIZE)
    character(4) :: value
    logical :: truth, falsehood, is_set
    call MPI_Abi_get_fortran_booleans(4, truth, falsehood, is_set)
    CHECK(is_set .and. truth .and. .not. falsehood)
    call MPI_Abi_get_fortran_info(info)
    call MPI_Info_get(info, 'mpi_integer_size', 4, value, is_set)
    CHECK(value == '4')
    call MPI_Comm_set_errhandler(MPI_COMM_SELF, MPI_ERRORS_RETURN)
    call MPI_Abi_set_fortran_booleans(4, .false., .true., e)
    CHECK(e == MPI_ERR_ABI)
    call MPI_Abi_set_fortran_booleans(4, .true., .false., e)
    CHECK(e == MPI_SUCCESS)
    call MPI_Abi_set_fortran_info(info, e)
    CHECK(e == MPI_SUCCESS)
    call MPI_Abi_set_fortran_info(info, e)
    CHECK(e == MPI_ERR_ABI)
    status%MPI_TAG = 12
    call MPI_Status_f082f(status, ints)
    call MPI_Status_f2f08(ints, again)
    CHECK(ints(MPI_TAG) == 12 .and. again%MPI_TAG == 12)
#endif
  end subroutine
end program
