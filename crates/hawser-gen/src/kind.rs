//! The kinds of parameter: what each is in C, and how an entry point hands it to a body.

#[derive(Clone, Copy)]
pub enum Kind {
    /// `c` is the C type in the ordinary and the large-count form; `check` names a function of `arg`.
    Integer {
        c: [&'static str; 2],
        check: &'static str,
    },
    Handle(&'static HandleKind),
    /// Message data, which only the engine touches.
    Buffer,
    String,
    Status,
    /// An address that means nothing to MPI. As an output, the address of one.
    Pointer,
    /// A C function, by its typedef. `large` says that the large-count form has a typedef of its own.
    Callback {
        typedef: &'static str,
        large: bool,
    },
    /// Three ints: first, last and stride.
    Range,
    /// An array that may be a special address, or one of strings: the body gets it as it came.
    /// `name` is the kind's, and `c` is as for `Unused`.
    Raw {
        name: &'static str,
        c: &'static str,
        rust: &'static str,
    },
    /// Accepted and not used. The C declarator has `{}` in place of the name.
    Unused {
        c: &'static str,
        rust: &'static str,
    },
}

#[derive(PartialEq)]
pub struct HandleKind {
    pub name: &'static str,
    /// The C type, after `MPI_`.
    pub c: &'static str,
    /// The Rust type of its id, for the kinds that Hawser implements.
    pub id: Option<&'static str>,
    /// The size of Open MPI's predefined objects, which programs copy by relocation.
    pub openmpi_bytes: usize,
}

const fn handle(
    name: &'static str,
    c: &'static str,
    id: Option<&'static str>,
    openmpi_bytes: usize,
) -> HandleKind {
    HandleKind { name, c, id, openmpi_bytes }
}

pub static HANDLES: [HandleKind; 11] = [
    handle("comm", "Comm", Some("CommId"), 512),
    handle("datatype", "Datatype", Some("TypeId"), 512),
    handle("errhandler", "Errhandler", Some("ErrhandlerId"), 1024),
    handle("file", "File", Some("FileId"), 1536),
    handle("group", "Group", Some("GroupId"), 256),
    handle("info", "Info", Some("InfoId"), 256),
    handle("message", "Message", Some("MessageId"), 256),
    handle("op", "Op", Some("OpId"), 2048),
    handle("request", "Request", Some("RequestId"), 256),
    handle("session", "Session", Some("SessionId"), 512),
    handle("win", "Win", Some("WinId"), 512),
];

impl Kind {
    pub fn named(name: &str) -> Option<Kind> {
        let integer = |small, large, check| Kind::Integer { c: [small, large], check };
        let int = |check| integer("int", "int", check);
        // The tool interface's handles are pointers that point nowhere.
        let token = |c| integer(c, c, "offset");
        let raw = |name, c, rust| Kind::Raw { name, c, rust };
        let callback = |typedef| Kind::Callback { typedef, large: false };
        Some(match name {
            "int" | "tag" => int("int"),
            "root" => int("root::<A>"),
            "flag" => int("flag"),
            "length" => int("length"),
            "rank" => int("destination::<A>"),
            "source" => int("source::<A>"),
            "recvtag" => int("recvtag::<A>"),
            "fint" => integer("MPI_Fint", "MPI_Fint", "int"),
            // Like Fortran's other status, it is read and written as ints.
            "f08_status" => integer("MPI_F08_status", "MPI_F08_status", "int"),
            "count" => integer("int", "MPI_Count", "count"),
            "bigcount" => integer("MPI_Count", "MPI_Count", "count"),
            // Distances: in elements within a datatype, in a collective's buffer, and in bytes.
            "stride" => integer("int", "MPI_Count", "distance"),
            "displ" => integer("int", "MPI_Aint", "distance"),
            "bytes" => integer("MPI_Aint", "MPI_Count", "distance"),
            "aint" => integer("MPI_Aint", "MPI_Aint", "distance"),
            "offset" => integer("MPI_Offset", "MPI_Offset", "offset"),
            "buffer" => Kind::Buffer,
            "string" => Kind::String,
            "status" => Kind::Status,
            "pointer" => Kind::Pointer,
            "range" => Kind::Range,
            "user_fn" => Kind::Callback { typedef: "MPI_User_function", large: true },
            "copy_fn" => callback("MPI_Copy_function"),
            "delete_fn" => callback("MPI_Delete_function"),
            "comm_copy_attr_fn" => callback("MPI_Comm_copy_attr_function"),
            "comm_delete_attr_fn" => callback("MPI_Comm_delete_attr_function"),
            "type_copy_attr_fn" => callback("MPI_Type_copy_attr_function"),
            "type_delete_attr_fn" => callback("MPI_Type_delete_attr_function"),
            "conversion_fn" => Kind::Callback { typedef: "MPI_Datarep_conversion_function", large: true },
            "extent_fn" => callback("MPI_Datarep_extent_function"),
            "win_copy_attr_fn" => callback("MPI_Win_copy_attr_function"),
            "win_delete_attr_fn" => callback("MPI_Win_delete_attr_function"),
            "win_errhandler_fn" => callback("MPI_Win_errhandler_function"),
            "comm_errhandler_fn" => callback("MPI_Comm_errhandler_function"),
            "file_errhandler_fn" => callback("MPI_File_errhandler_function"),
            "session_errhandler_fn" => callback("MPI_Session_errhandler_function"),
            "user_fn_x" => callback("MPIX_User_function_x"),
            "destructor" => callback("MPIX_Destructor_function"),
            "comm_errhandler_fn_x" => callback("MPIX_Comm_errhandler_function_x"),
            "file_errhandler_fn_x" => callback("MPIX_File_errhandler_function_x"),
            "session_errhandler_fn_x" => callback("MPIX_Session_errhandler_function_x"),
            "win_errhandler_fn_x" => callback("MPIX_Win_errhandler_function_x"),
            "query_fn" => callback("MPI_Grequest_query_function"),
            "free_fn" => callback("MPI_Grequest_free_function"),
            "cancel_fn" => callback("MPI_Grequest_cancel_function"),
            // Pointers and not arrays, or the compiler would take MPI_UNWEIGHTED for an array that is too short.
            "weights" => raw("weights", "const int *{}", "*mut c_int"),
            "weights_out" => raw("weights_out", "int *{}", "*mut c_int"),
            "errcodes" => raw("errcodes", "int {}[]", "*mut c_int"),
            "arguments" => raw("arguments", "char *{}[]", "*mut *mut c_char"),
            "commands" => raw("commands", "char *{}[]", "*mut *mut c_char"),
            "argument_lists" => raw("argument_lists", "char **{}[]", "*mut *mut *mut c_char"),
            "t_safety" => integer("MPI_T_cb_safety", "MPI_T_cb_safety", "int"),
            "t_order" => integer("MPI_T_source_order", "MPI_T_source_order", "int"),
            "t_enum" => token("MPI_T_enum"),
            "t_cvar" => token("MPI_T_cvar_handle"),
            "t_pvar" => token("MPI_T_pvar_handle"),
            "t_session" => token("MPI_T_pvar_session"),
            "t_registration" => token("MPI_T_event_registration"),
            "t_instance" => token("MPI_T_event_instance"),
            "event_cb_function" => callback("MPI_T_event_cb_function"),
            "free_cb_function" => callback("MPI_T_event_free_cb_function"),
            "dropped_cb_function" => callback("MPI_T_event_dropped_cb_function"),
            "argc" => Kind::Unused { c: "int *{}", rust: "*mut c_int" },
            "argv" => Kind::Unused { c: "char ***{}", rust: "*mut c_void" },
            "words" => Kind::Unused { c: "char *{}[]", rust: "*mut c_void" },
            // Stable Rust cannot define a variadic function, and this one need not look at the rest.
            "level" => Kind::Unused { c: "const int {}, ...", rust: "c_int" },
            _ => Kind::Handle(HANDLES.iter().find(|kind| kind.name == name)?),
        })
    }
}
