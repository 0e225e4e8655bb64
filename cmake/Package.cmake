# What `cmake --install` leaves for find_package(kt_moe).

include(CMakePackageConfigHelpers)

set_target_properties(kt_core PROPERTIES EXPORT_NAME core OUTPUT_NAME kt_moe)
install(TARGETS kt_core EXPORT kt_moe ARCHIVE DESTINATION lib COMPONENT core)
install(EXPORT kt_moe NAMESPACE kt_moe:: FILE kt_moeTargets.cmake DESTINATION lib/cmake/kt_moe COMPONENT core)
install(DIRECTORY cpp/ DESTINATION include/kt_moe COMPONENT core FILES_MATCHING PATTERN "*.h"
        REGEX "kernels/(vector|portable|avx[^/]*|amx)$" EXCLUDE)

write_basic_package_version_file(kt_moeConfigVersion.cmake COMPATIBILITY AnyNewerVersion)
install(FILES cmake/kt_moeConfig.cmake ${PROJECT_BINARY_DIR}/kt_moeConfigVersion.cmake
        DESTINATION lib/cmake/kt_moe COMPONENT core)
