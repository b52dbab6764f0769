# Finds the host's Python. The launcher sets $setting, $own and $own_libraries before this, and
# starts $python after it. It must run in any POSIX shell.

# Whether the path and each folder above it belong to this user or root, and are theirs alone.
only_ours() (
    path=$1
    while [ -n "$path" ]; do
        set -- "$@" "$path"
        if [ -L "$path" ]; then
            target=$(readlink "$path")
            case $target in /*) ;; *) target=${path%/*}/$target ;; esac
            only_ours "$target" || exit 1
        fi
        path=${path%/*}
    done
    # One stat for all, as each process costs milliseconds of every launch.
    facts=$(stat -c '%u %G %A' "$@" / 2>/dev/null) || exit 1
    echo "$facts" | while read -r owner group mode; do
        [ "$owner" = 0 ] || [ "$owner" = "$me" ] || exit 1
        case $mode in
            l* | d????????[tT]) ;; # a link's mode means nothing; a sticky folder guards its entries
            ????????w?) exit 1 ;;
            ?????w????) [ "$group" = root ] || [ "$group" = "$(id -un)" ] || exit 1 ;;
        esac
    done
)

# Prints what a login shell makes of $1, an expression for sh. A command over SSH has another
# environment than the one that the user knows. Most ~/.bashrc files need an interactive shell.
from_login_shell() {
    ask="sh -c 'echo; echo \"dlctl-found:$1\"'"
    timeout -s KILL 10 setsid "${SHELL:-sh}" -l -i -c "$ask" </dev/null 2>/dev/null | answer ||
        printf '%s\n' "$ask" | "${SHELL:-sh}" -l 2>/dev/null | answer
}

answer() {
    sed -n '/^dlctl-found:/{s///p;q;}' | grep .
}

find_command() {
    from_login_shell "\$(command -v $1)" || command -v "$1"
}

case $setting in
    '~/'*) python=$HOME/${setting#'~/'} ;;
    */*) python=$setting ;;
    *[!A-Za-z0-9._+-]*) python= ;;
    ?*) python=$(find_command "$setting") ;;
    *)
        me=$(id -u)
        if [ -x "$own" ] && only_ours "$own" &&
            { [ ! -e "$own_libraries" ] || only_ours "$own_libraries"; }; then
            python=$own
        else
            python=$(find_command python3)
        fi
        ;;
esac

# A Python from `module load` may find its libpython only with the login's LD_LIBRARY_PATH.
if [ -x "$python" ] && ! "$python" -V </dev/null >/dev/null 2>&1; then
    LD_LIBRARY_PATH=$(from_login_shell '$LD_LIBRARY_PATH') && export LD_LIBRARY_PATH
fi
