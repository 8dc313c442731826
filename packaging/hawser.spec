Name: hawser
Version: %{hawser_version}
Release: 1
Summary: %{hawser_summary}
License: MIT
Prefix: /usr
# Found automatically, the stubs would offer this package in place of Open MPI's and MPICH's.
AutoReqProv: no
Requires: libc.so.6(GLIBC_2.17)(64bit), libgcc_s.so.1()(64bit)

# The files are final, and CentOS 7 must be able to read them.
%global __os_install_post %{nil}
%global _build_id_links none
%global _binary_payload w6.xzdio

%description
%{hawser_description}

%install
cp -a "%{hawser_root}/usr" "%{buildroot}"

%files
/usr/lib/hawser
/usr/bin/hawser
/usr/share/man/man1/hawser.1
/usr/share/man/man1/hawser-selftest.1
/usr/share/bash-completion/completions/hawser
/usr/share/zsh/site-functions/_hawser
